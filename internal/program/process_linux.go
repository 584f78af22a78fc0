package program

import (
	"os"
	"os/exec"
	"syscall"
)

// tieToParent gives cmd its own process group, and has it killed if this
// process dies.
func tieToParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
}

func kill(p *os.Process) { _ = syscall.Kill(-p.Pid, syscall.SIGKILL) }
