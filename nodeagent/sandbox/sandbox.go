// Package sandbox makes the program that holds a pod's namespaces open, and the root file system around it.
//
// The program is four system calls, so it is assembled here: that needs no registry, no compiler and no
// binary file in the repository, and it idles in a few pages of memory.
package sandbox

import (
	"archive/tar"
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
)

// Path is where the program lies in its root file system.
const Path = "/idle"

// The file is loaded whole at base: headers, then data, then code.
const (
	base        = 0x400000
	headerSize  = 64
	segmentSize = 56
	ignoreAddr  = base + headerSize + segmentSize
	signalsAddr = ignoreAddr + 32
	codeAddr    = signalsAddr + 8
)

// These are the same on both architectures.
const (
	sigINT, sigTERM, sigCHLD = 2, 15, 17
	sigIgnore                = 1
	sigBlock                 = 0
	sigsetSize               = 8
)

// Program returns a static Linux executable that reaps its children and exits on SIGTERM or SIGINT.
func Program(goarch string) ([]byte, error) {
	cpu, ok := architectures[goarch]
	if !ok {
		return nil, fmt.Errorf("pods can run on amd64 and arm64, but this host is %s", goarch)
	}

	// The kernel itself reaps the children of a process that ignores SIGCHLD.
	code := cpu.call(cpu.sigaction, [4]uint32{sigCHLD, ignoreAddr, 0, sigsetSize})
	// Process 1 is sent only the signals that it handles or blocks.
	code = append(code, cpu.call(cpu.sigprocmask, [4]uint32{sigBlock, signalsAddr, 0, sigsetSize})...)
	// The wait is interrupted when the container is paused and resumed.
	code = append(code, cpu.retry(cpu.call(cpu.sigtimedwait, [4]uint32{signalsAddr, 0, 0, sigsetSize}))...)
	code = append(code, cpu.call(cpu.exit, [4]uint32{})...)

	size := uint64(codeAddr - base + len(code))
	head, err := binary.Append(nil, binary.LittleEndian, struct {
		Header  elf.Header64
		Segment elf.Prog64
		Ignore  [4]uint64 // struct sigaction
		Signals uint64
	}{
		Header: elf.Header64{
			Ident: [elf.EI_NIDENT]byte{0x7f, 'E', 'L', 'F', byte(elf.ELFCLASS64), byte(elf.ELFDATA2LSB), byte(elf.EV_CURRENT)},
			Type:  uint16(elf.ET_EXEC), Machine: uint16(cpu.machine), Version: uint32(elf.EV_CURRENT),
			Entry: codeAddr, Phoff: headerSize, Ehsize: headerSize, Phentsize: segmentSize, Phnum: 1,
		},
		Segment: elf.Prog64{
			Type: uint32(elf.PT_LOAD), Flags: uint32(elf.PF_R | elf.PF_X),
			Vaddr: base, Paddr: base, Filesz: size, Memsz: size, Align: 0x10000,
		},
		Ignore:  [4]uint64{sigIgnore},
		Signals: 1<<(sigINT-1) | 1<<(sigTERM-1),
	})
	return append(head, code...), err
}

// RootFS returns a tar archive that holds only the program. The same program gives the same bytes.
func RootFS(goarch string) ([]byte, error) {
	program, err := Program(goarch)
	if err != nil {
		return nil, err
	}
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	if err := w.WriteHeader(&tar.Header{Name: Path[1:], Mode: 0o555, Size: int64(len(program))}); err != nil {
		return nil, err
	}
	if _, err := w.Write(program); err != nil {
		return nil, err
	}
	err = w.Close()
	return archive.Bytes(), err
}
