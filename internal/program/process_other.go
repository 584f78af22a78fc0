//go:build !linux

package program

import (
	"os"
	"os/exec"
)

func tieToParent(*exec.Cmd) {}

func kill(p *os.Process) { _ = p.Kill() }
