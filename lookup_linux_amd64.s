//go:build !purego && !race

#include "go_asm.h"
#include "textflag.h"

// The halves of one of the hasher's 128-bit secrets.
#define HI 0
#define LO 8

#define HASHER(field, half) (table_hasher+field+half)(DI)

// ADDPRODUCT is uint128.addProduct, for the words in AX and DX and the secrets hi and lo.
// The sum is in R9:R8.
#define ADDPRODUCT(hi, lo) \
	ADDQ hi, AX; \
	ADDQ lo, DX; \
	MULQ DX;     \
	ADDQ AX, R8; \
	ADCQ DX, R9

// Each lookup hashes its key, and leaves the rest to find. Each part names
// the Go code that it must agree with. The declarations in lookup_linux_amd64.go say
// what the assembly saves.

// func lookup(tb *table, key string) (e entry)
TEXT ·lookup(SB), NOSPLIT|NOFRAME, $0-56
	MOVQ  tb+0(FP), DI
	MOVQ  key_base+8(FP), SI
	MOVQ  key_len+16(FP), CX
	XORL  R13, R13
	MOVQ  (table_clock+clock_tsc+asmTSC_Calibration)(DI), R12
	TESTQ R12, R12
	JEQ   generic
	CMPQ  CX, $const_asmBlockSize
	JHI   generic
	JMP   hash<>(SB)

generic:
	JMP ·lookupGeneric(SB)

// func lookupAt(tb *table, key *string, ticks *uint64) (e entry)
TEXT ·lookupAt(SB), NOSPLIT|NOFRAME, $0-56
	MOVQ  tb+0(FP), DI
	MOVQ  key+8(FP), CX
	MOVQ  (CX), SI
	MOVQ  8(CX), CX
	MOVQ  ticks+16(FP), R13
	MOVQ  (table_clock+clock_tsc+asmTSC_Calibration)(DI), R12
	TESTQ R12, R12
	JEQ   generic
	CMPQ  CX, $const_asmBlockSize
	JHI   generic
	JMP   hash<>(SB)

generic:
	JMP ·lookupAtGeneric(SB)

// hash takes a key's bytes in SI and its length in CX, and goes on to find.
TEXT hash<>(SB), NOSPLIT|NOFRAME, $0-56
	// keyhash.IsShort
	LEAQ -8(CX), BX
	CMPQ BX, $8
	JHI  notShort

	// Hasher.Short: x in R8, y in R9, and c in R11:R10.
	MOVQ (SI), R8
	MOVQ (SI)(BX*1), R9
	SHLQ $4, BX                             // uint128__size
	MOVQ HASHER(asmHasher_c, LO)(BX*1), R10
	MOVQ HASHER(asmHasher_c, HI)(BX*1), R11

reduced:
	// The top half of a×x + b×y + c.
	MOVQ  R8, AX
	MULQ  HASHER(asmHasher_a, LO)
	ADDQ  AX, R10
	ADCQ  DX, R11
	MOVQ  R9, AX
	MULQ  HASHER(asmHasher_b, LO)
	IMULQ HASHER(asmHasher_a, HI), R8
	IMULQ HASHER(asmHasher_b, HI), R9
	ADDQ  R9, R8
	ADDQ  R10, AX
	ADCQ  R11, DX
	ADDQ  DX, R8
	JMP   find<>(SB)

notShort:
	// Hasher.NotShort: c is d×n + e.
	MOVQ  CX, AX
	MULQ  HASHER(asmHasher_d, LO)
	MOVQ  HASHER(asmHasher_d, HI), R11
	IMULQ CX, R11
	ADDQ  HASHER(asmHasher_e, HI), R11
	MOVQ  HASHER(asmHasher_e, LO), R10
	ADDQ  AX, R10
	ADCQ  DX, R11
	XORL  R8, R8
	XORL  R9, R9
	SUBQ  $16, CX
	JCS   underEight

	// Hasher.sum: the last 16 bytes, and then those at each BX before them.
	MOVQ (SI)(CX*1), AX
	MOVQ 8(SI)(CX*1), DX
	ADDPRODUCT(HASHER(asmHasher_c, HI), HASHER(asmHasher_c, LO))
	XORL BX, BX

sum:
	MOVQ (SI)(BX*1), AX
	MOVQ 8(SI)(BX*1), DX
	ADDQ $16, BX
	ADDPRODUCT(HASHER(asmHasher_c, HI)(BX*1), HASHER(asmHasher_c, LO)(BX*1))
	CMPQ BX, CX
	JCS  sum
	JMP  reduced

underEight:
	ADDQ $16, CX
	JEQ  reduced
	CMPQ CX, $4
	JCS  underFour
	MOVL -4(SI)(CX*1), R8
	SHLQ $32, R8
	MOVL (SI), AX
	ORQ  AX, R8
	JMP  reduced

underFour:
	MOVBLZX -1(SI)(CX*1), R8
	SHLL    $8, R8
	SHRQ    $1, CX
	MOVB    (SI)(CX*1), R8
	SHLL    $8, R8
	MOVB    (SI), R8
	JMP     reduced

// func lookupID(tb *table, id uint64) (_ uint64, e entry)
TEXT ·lookupID(SB), NOSPLIT|NOFRAME, $0-56
	MOVQ  tb+0(FP), DI
	MOVQ  (table_clock+clock_tsc+asmTSC_Calibration)(DI), R12
	TESTQ R12, R12
	JEQ   generic

	// Hasher.ID
	XORL  R13, R13
	MOVQ  id+8(FP), AX
	MOVQ  AX, R8
	IMULQ HASHER(asmHasher_b, HI), R8
	MULQ  HASHER(asmHasher_b, LO)
	ADDQ  HASHER(asmHasher_id, HI), R8
	ADDQ  HASHER(asmHasher_id, LO), AX
	ADCQ  DX, R8
	JMP   find<>(SB)

generic:
	JMP ·lookupIDGeneric(SB)

// find takes the table in DI, its calibration in R12, the result of multiply-shift in R8,
// and in R13 the address of ticks, or 0. It stores the entry that its caller returns. Every
// caller must have that at offset 24, which go vet does not check here.
//
// The comment on table.find lists the shared words that this loads. Each must be
// loaded exactly as often as there, and in that order; a memory operand counts as a
// load. amd64 keeps loads in order, so each is as good as an atomic one.
TEXT find<>(SB), NOSPLIT|NOFRAME, $0-56
	// keyhash.Scramble
	MOVQ  R8, AX
	SHRQ  $32, AX
	XORQ  AX, R8
	JEQ   zero
	MOVQ  $const_asmScrambler, AX
	IMULQ AX, R8

hashed:
	// The rule set in BX, its directory in DI, and the directory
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
	CMPL  R11, $(1<<const_asmWideShift)
	JCC   widen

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
	TESTQ R13, R13
	JNE   shared
	RDTSC
	SHLQ  $32, DX
	ORQ   DX, AX

convert:
	MOVQ AX, DX
	SUBQ asmCalibration_Anchor(R12), DX
	CMPQ DX, asmCalibration_Trusted(R12)
	JCC  none
	MULQ asmCalibration_Rate(R12)
	MOVQ asmCalibration_Offset(R12), CX

	// ruleSet.admits
	SUBQ ruleSet_base(BX), CX // which need not wait for the multiplication
	ADDQ CX, DX
	CMPQ DX, asmDirectory_NotBefore(DI)
	JLT  none
	CMPQ DX, ruleSet_span(BX)
	JGE  none
	CMPQ R15, asmDirectory_Stride(DI)
	JNE  wide

unblocked:
	MOVQ BX, e_rules+24(FP)
	MOVQ SI, e_slot_tag+32(FP)
	MOVQ R9, e_old+40(FP)
	MOVQ DX, e_t+48(FP)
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
	MOVL R11, AX
	SHRL $const_asmWideShift, AX
	ADDQ AX, R15
	ANDL $((1<<const_asmWideShift)-1), R11
	JMP  shaped

wide:
	MOVQ asmDirectory_Stride(DI), AX
	CMPQ (SI)(AX*8), $const_asmTouched
	JLS  unblocked

none:
	XORL R10, R10
	XORL SI, SI

absent:
	MOVQ $0, e_rules+24(FP)
	MOVQ R10, e_slot_tag+32(FP)
	MOVQ R8, e_old+40(FP)
	MOVQ SI, e_t+48(FP)
	RET

shared:
	MOVQ  (R13), AX
	TESTQ AX, AX
	JNE   convert
	RDTSC
	SHLQ  $32, DX
	ORQ   DX, AX
	MOVQ  AX, (R13)
	JMP   convert

zero:
	INCQ R8
	JMP  hashed
