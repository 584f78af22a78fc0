//go:build !purego && !race

#include "go_asm.h"
#include "textflag.h"

// The halves of one of the hasher's 128-bit secrets.
#define HI 0
#define LO 8

#define HASHER(field, half) (table_hasher+field+half)(DI)

// func lookup(tb *table, key string, long uint64) (tag uint64, e entry)
//
// The comment on lookupGeneric lists the shared words that this loads. Each must be
// loaded exactly as often as there, and in that order; a memory operand counts as a
// load. amd64 keeps loads in order, so each is as good as an atomic one. Each part
// below names the Go code that it must agree with. The declaration in
// lookup_linux_amd64.go says what the assembly saves.
TEXT ·lookup(SB), NOSPLIT|NOFRAME, $0-72
	MOVQ  tb+0(FP), DI
	MOVQ  (table_clock+clock_tsc+asmTSC_Calibration)(DI), R12
	TESTQ R12, R12
	JEQ   generic

	// keyhash.IsShort
	MOVQ key_len+16(FP), CX
	SUBQ $8, CX
	CMPQ CX, $8
	JHI  notShort

	// Hasher.Short, into R8
	MOVQ  key_base+8(FP), SI
	MOVQ  (SI), R8
	MOVQ  (SI)(CX*1), R9
	SHLQ  $4, CX                                    // uint128__size
	MOVQ  R8, AX
	MULQ  HASHER(asmHasher_a, LO)
	MOVQ  AX, R10
	MOVQ  DX, R11
	MOVQ  R9, AX
	MULQ  HASHER(asmHasher_b, LO)
	IMULQ HASHER(asmHasher_a, HI), R8
	IMULQ HASHER(asmHasher_b, HI), R9
	ADDQ  HASHER(asmHasher_c, LO)(CX*1), R10
	ADCQ  HASHER(asmHasher_c, HI)(CX*1), R11
	ADDQ  AX, R10
	ADCQ  DX, R11
	ADDQ  R9, R8
	ADDQ  R11, R8

	// keyhash.Scramble
	MOVQ  R8, AX
	SHRQ  $32, AX
	XORQ  AX, R8
	JEQ   zero
	MOVQ  $const_asmScrambler, AX
	IMULQ AX, R8

hashed:
	MOVQ R8, tag+32(FP)

	// ruleSet.follow: the rule set in BX, its directory in DI, and the directory
	// entry's Words in R10 and Len in R11.
	MOVQ  table_ruleSet(DI), BX
	MOVQ  ruleSet_directory(BX), DI
	TESTQ DI, DI
	JEQ   none
	MOVQ  R8, CX
	SHRQ  $const_shardShift, CX
	ANDQ  asmDirectory_Mask(DI), CX
	SHLQ  $4, CX                      // asmEntry__size
	ADDQ  asmDirectory_Entries(DI), CX
	MOVQ  asmEntry_Words(CX), R10
	MOVL  asmEntry_Len(CX), R11
	CMPQ  R10, asmEntry_Words(CX)
	JNE   none
	TESTQ R10, R10
	JEQ   none

	// Directory.Shape: the slots in R11, and the stride in R15.
	MOVQ  asmDirectory_Stride(DI), R15
	TESTL $(1<<const_asmWideBit), R11
	JNE   widen

shaped:
	// slots.Home and slots.Probe: the slot's number in DX, and its index in SI.
	MOVQ R11, AX
	MULQ R8

probe:
	MOVQ  DX, SI
	IMULQ R15, SI
	MOVQ  (R10)(SI*8), CX
	CMPQ  R8, CX
	JNE   next
	LEAQ  (R10)(SI*8), SI
	MOVQ  (8*const_asmFirst)(SI), R9

	// tsc.Read and Calibration.Convert, into DX
	RDTSC
	SHLQ $32, DX
	ORQ  DX, AX
	MOVQ AX, DX
	SUBQ asmCalibration_Anchor(R12), DX
	CMPQ DX, asmCalibration_Trusted(R12)
	JCC  none
	MULQ asmCalibration_Rate(R12)
	ADDQ asmCalibration_Offset(R12), DX

	// entry.atTime
	SUBQ ruleSet_base(BX), DX
	CMPQ DX, asmDirectory_NotBefore(DI)
	JLT  none
	CMPQ DX, ruleSet_span(BX)
	JGE  none
	CMPQ R15, asmDirectory_Stride(DI)
	JNE  wide

unblocked:
	MOVQ BX, e_rules+40(FP)
	MOVQ SI, e_slot_tag+48(FP)
	MOVQ R9, e_old+56(FP)
	MOVQ DX, e_t+64(FP)
	RET

next:
	// The tag must not be loaded again. If this very key had been inserted meanwhile,
	// the probe would step past it, and lookupInShard would insert it twice.
	TESTQ CX, CX
	JEQ   absent
	INCQ  DX
	CMPQ  DX, R11
	JNE   probe
	XORL  DX, DX
	JMP   probe

widen:
	BTRL $const_asmWideBit, R11
	INCQ R15
	JMP  shaped

wide:
	CMPQ -8(SI)(R15*8), $const_asmTouched
	JLS  unblocked

none:
	XORL R10, R10
	XORL SI, SI

absent:
	MOVQ $0, e_rules+40(FP)
	MOVQ R10, e_slot_tag+48(FP)
	MOVQ $0, e_old+56(FP)
	MOVQ SI, e_t+64(FP)
	RET

notShort:
	MOVQ  long+24(FP), R8
	TESTQ R8, R8
	JNE   hashed

zero:
	INCQ R8
	JMP  hashed

generic:
	JMP ·lookupGeneric(SB)
