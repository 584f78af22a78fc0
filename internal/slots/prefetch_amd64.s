//go:build !purego

#include "textflag.h"

// func prefetch(w *Word)
TEXT ·prefetch(SB), NOSPLIT|NOFRAME, $0-8
	MOVQ       w+0(FP), AX
	PREFETCHT0 (AX)
	RET
