package simd

// #include "ops.h"
import "C"

import (
	"sync"

	"golang.org/x/sys/cpu"
	"golang.org/x/sys/unix"
)

func init() {
	// The first CPUs with AVX-512 lack the instruction that its packed products use.
	if !cpu.X86.HasAVX512VNNI {
		C.llmd_avx512[C.PACKED] = C.llmd_avx2[C.PACKED]
	}
	for kind, kernel := range C.llmd_amx {
		if kernel.count == nil {
			C.llmd_amx[kind] = C.llmd_avx512[kind]
		}
	}
}

// mayUseTiles asks Linux to save this process's tile registers, without which they fault.
var mayUseTiles = sync.OnceValue(func() bool {
	const requestPermission, tileData = 0x1023, 18
	_, _, failure := unix.Syscall(unix.SYS_ARCH_PRCTL, requestPermission, tileData, 0)
	return failure == 0
})

func nativeISAs() []ISA {
	var isas []ISA
	avx512 := cpu.X86.HasAVX512F && cpu.X86.HasAVX512BW && cpu.X86.HasAVX512DQ && cpu.X86.HasAVX512VL
	if avx512 && cpu.X86.HasAMXBF16 && cpu.X86.HasAMXInt8 && mayUseTiles() {
		isas = append(isas, ISA{"amx", &C.llmd_amx[0]})
	}
	if avx512 {
		isas = append(isas, ISA{"avx512", &C.llmd_avx512[0]})
	}
	// Every CPU with these two has F16C as well.
	if cpu.X86.HasAVX2 && cpu.X86.HasFMA {
		isas = append(isas, ISA{"avx2", &C.llmd_avx2[0]})
	}
	return isas
}
