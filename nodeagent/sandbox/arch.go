package sandbox

import (
	"debug/elf"
	"encoding/binary"
)

// An architecture has the numbers of the system calls, and the two pieces of machine code that make them.
type architecture struct {
	machine                                    elf.Machine
	sigaction, sigprocmask, sigtimedwait, exit uint32

	call func(number uint32, args [4]uint32) []byte
	// retry repeats a call while it fails.
	retry func(call []byte) []byte
}

var le = binary.LittleEndian

var architectures = map[string]architecture{
	"amd64": {
		machine: elf.EM_X86_64, sigaction: 13, sigprocmask: 14, sigtimedwait: 128, exit: 231,
		call: func(number uint32, args [4]uint32) []byte {
			code := le.AppendUint32([]byte{0xb8}, number) // mov eax, number
			for i, mov := range [][]byte{{0xbf}, {0xbe}, {0xba}, {0x41, 0xba}} {
				code = le.AppendUint32(append(code, mov...), args[i]) // mov edi, esi, edx, r10d
			}
			return append(code, 0x0f, 0x05) // syscall
		},
		retry: func(call []byte) []byte {
			code := append(call, 0x85, 0xc0)                  // test eax, eax
			return append(code, 0x78, byte(-(len(code) + 2))) // js call
		},
	},
	"arm64": {
		machine: elf.EM_AARCH64, sigaction: 134, sigprocmask: 135, sigtimedwait: 137, exit: 94,
		call: func(number uint32, args [4]uint32) []byte {
			code := le.AppendUint32(nil, 0xd2800000|number<<5|8) // movz x8, number
			for i, arg := range args {
				code = le.AppendUint32(code, 0xd2800000|(arg&0xffff)<<5|uint32(i)) // movz xi, low half
				code = le.AppendUint32(code, 0xf2a00000|(arg>>16)<<5|uint32(i))    // movk xi, high half, lsl 16
			}
			return le.AppendUint32(code, 0xd4000001) // svc 0
		},
		retry: func(call []byte) []byte {
			back := uint32(-len(call)/4) & 0x3fff
			return le.AppendUint32(call, 0xb7f80000|back<<5) // tbnz x0, 63, call
		},
	},
}
