package main

const assembly = "lookup_linux_amd64.s"

// Checks that race threads get much more time to find a fault in, and stop once they have.

func looking(tests string) []check {
	return []check{{
		name: "lookups", dir: ".", tests: "^TestLookup" + tests, defaultBuild: true,
		verdict: "wrong entry", flags: []string{"-stress=2m"},
	}}
}

func stress(tests string) []check {
	return []check{{
		name: "stress", dir: ".", tests: "^TestStress" + tests, defaultBuild: true,
		verdict: "wrong count|wrong table", flags: []string{"-stress=30s"},
	}}
}

var (
	agreement = looking("AgreesWithGo")
	hashing   = looking("HashesAsGoDoes")
	times     = looking("KeepsToItsTimes")
	trust     = looking("TrustsTheCounter")
)

// These are how lookup and lookupAt end, after their tests for a calibration.
const (
	blockTest  = "CMPQ  CX, $const_asmBlockSize"
	toHash     = "\n\tJHI   generic\n\tJMP   hash<>(SB)\n\ngeneric:\n\tJMP "
	endOfPlain = toHash + "·lookupGeneric"
	endOfAt    = toHash + "·lookupAtGeneric"
)

var earlierTicks = check{name: "lookups", dir: ".", tests: "^TestParkedTicks", verdict: "wrong entry"}

// R14 is free in the assembly, so a mutant can keep an early load there.
var assemblyMutants = []mutant{
	{"asm-no-calibration", assembly, "JEQ   generic\n\t" + blockTest + endOfPlain, blockTest + endOfPlain, looking("DoesWithoutACalibration")},
	{"asm-at-no-calibration", assembly, "JEQ   generic\n\t" + blockTest + endOfAt, blockTest + endOfAt, []check{earlierTicks}},
	{"asm-id-no-calibration", assembly, "JEQ   generic\n\n\t// Hasher.ID", "//", looking("DoesWithoutACalibration")},

	// The hash.
	{"asm-short-to-15", assembly, "CMPQ BX, $8", "CMPQ BX, $7", hashing},
	{"asm-short-to-17", assembly, "CMPQ BX, $8", "CMPQ BX, $9", hashing},
	{"asm-short-from-0", assembly, "JHI  notShort", "JGT notShort", hashing},
	{"asm-no-first-carry", assembly, "ADCQ  DX, R11\n\tMOVQ  R9", "ADDQ DX, R11\nMOVQ R9", hashing},
	{"asm-no-second-carry", assembly, "ADCQ  R11, DX", "ADDQ R11, DX", hashing},
	{"asm-no-length-carry", assembly, "ADCQ  DX, R11\n\tXORL", "ADDQ DX, R11\nXORL", hashing},
	{"asm-no-sum-carry", assembly, "ADCQ DX, R9", "ADDQ DX, R9", hashing},
	{"asm-no-id-carry", assembly, "ADCQ  DX, R8", "ADDQ DX, R8", hashing},
	{"asm-sum-too-long", assembly, blockTest + endOfPlain, "CMPQ CX, $(const_asmBlockSize+1)" + endOfPlain, hashing},
	{"asm-at-sum-too-long", assembly, blockTest + endOfAt, "CMPQ CX, $(const_asmBlockSize+1)" + endOfAt, []check{earlierTicks}},
	{"asm-sum-once-more", assembly, "JCS  sum", "JLS sum", hashing},
	{"asm-bytes-to-4", assembly, "JCS  underFour", "JLS underFour", hashing},
	{"asm-tag-zero", assembly, "JEQ   zero", "", looking("AvoidsTagZero")},

	// The directory.
	{"asm-no-directory", assembly, "TESTQ DI, DI\n\tJEQ   none", "", agreement},
	{"asm-wrong-shard", assembly, "$const_shardShift", "$(const_shardShift+1)", agreement},
	{"asm-torn-directory-entry", assembly, "CMPQ  R10, asmEntry_Words(CX)\n\tJNE   none", "", looking("InOrderMixesNoArrays")},
	{
		"asm-slots-first", assembly,
		"MOVQ  asmEntry_Words(CX), R10\n\tMOVL  asmEntry_Len(CX), R11",
		"MOVL asmEntry_Len(CX), R11\nMOVQ asmEntry_Words(CX), R10",
		looking("InOrderMixesNoArrays"),
	},
	{"asm-nil-directory-entry", assembly, "TESTQ R10, R10\n\tJEQ   none", "", agreement},

	// The probe.
	{"asm-tag-loaded-twice", assembly, "TESTQ CX, CX", "CMPQ (R10)(SI*8), $0", stress("FirstCalls/one_shard")},
	{"asm-any-tag", assembly, "CMPQ  R8, CX\n\tJNE   next", "TESTQ CX, CX\nJEQ next", agreement},
	{"asm-no-probe", assembly, "JEQ   absent", "JMP absent", agreement},
	{"asm-no-wrap", assembly, "XORL  DX, DX\n\tJMP   probe", "JMP absent", agreement},
	{"asm-wrap-to-1", assembly, "XORL  DX, DX", "MOVL $1, DX", agreement},
	{"asm-wrap-late", assembly, "JNE   probe", "JLS probe", agreement},
	{"asm-tag-for-state", assembly, "(8*const_asmFirst)(SI), R9", "(SI), R9", agreement},
	{"asm-miss-without-tag", assembly, "MOVQ R8, e_old", "MOVQ $0, e_old", agreement},
	{"asm-stale-miss", assembly, "XORL R10, R10", "", times},

	// Blocks.
	{"asm-narrow-stride", assembly, "ADDQ AX, R15", "", agreement},
	{"asm-past-blocks", assembly, "JNE  wide", "", append(stress("Blocks"), agreement...)},
	{
		"asm-block-first", assembly,
		"CMPQ (SI)(AX*8)," + also + "MOVQ  (8*const_asmFirst)(SI), R9", "CMPQ R14," + also + "MOVQ asmDirectory_Stride(DI), R14\nMOVQ (SI)(R14*8), R14\nMOVQ (8*const_asmFirst)(SI), R9",
		looking("InOrderReadsTheBlock"),
	},
	{"asm-wrong-block-word", assembly, "(SI)(AX*8)", "-8(SI)(AX*8)", agreement},

	// The time.
	{
		"asm-time-before-state", assembly,
		"MOVQ  (8*const_asmFirst)(SI), R9" + also + "convert:", "" + also + "convert:\nMOVQ (8*const_asmFirst)(SI), R9",
		looking("InOrderReadsTheTime"),
	},
	{"asm-always-trusted", assembly, "JCC  none", "", trust},
	{"asm-trusted-early", assembly, "JCC  none", "JGE none", trust},
	{"asm-no-anchor", assembly, "SUBQ asmCalibration_Anchor(R12), DX", "", trust},
	{
		"asm-offset-first", assembly,
		"asmCalibration_Offset(R12)" + also + "TESTQ R13, R13", "R14" + also + "MOVQ asmCalibration_Offset(R12), R14\nTESTQ R13, R13",
		looking("InOrderReadsTheOffset"),
	},
	{
		"asm-not-before-first", assembly,
		"asmDirectory_NotBefore(DI)" + also + "MOVQ  R8, CX",
		"R14" + also + "MOVQ asmDirectory_NotBefore(DI), R14\nMOVQ R8, CX",
		looking("InOrderReadsTheFloor"),
	},
	{"asm-no-not-before", assembly, "CMPQ DX, asmDirectory_NotBefore(DI)", "CMPQ DX, $0", times},
	{"asm-not-before-excluded", assembly, "JLT  none", "JLE none", times},
	{"asm-no-span", assembly, "JGE  none", "", times},
	{"asm-span-included", assembly, "JGE  none", "JGT none", times},

	// The ticks that claims share.
	{"asm-ticks-ignored", assembly, "JNE   convert", "", []check{earlierTicks}},
	{"asm-ticks-never-read", assembly, "JNE   convert", "JMP convert", []check{earlierTicks}},
	{"asm-ticks-not-left", assembly, "MOVQ  AX, (R13)", "", []check{earlierTicks}},
	{"asm-half-of-ticks-left", assembly, "MOVQ  AX, (R13)", "MOVL AX, (R13)", []check{earlierTicks}},
}
