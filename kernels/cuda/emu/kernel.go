package emu

/*
#cgo LDFLAGS: -ldl
#cgo noescape call
#cgo nocallback call
#include <dlfcn.h>
#include <stdlib.h>

static void call(void* kernel, const void* args, int x, int y) { ((void (*)(const void*, int, int))kernel)(args, x, y); }
*/
import "C"

import (
	"bytes"
	"crypto/sha256"
	"embed"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"sync"
	"unsafe"

	"github.com/llmd/llmd/kernels/cuda"
)

//go:embed twin
var twin embed.FS

var (
	// mu guards modules, and each module's one set of fibers.
	mu      sync.Mutex
	modules = map[string]unsafe.Pointer{}
)

// Stack protection and shadow stacks would take a switch of fibers for an attack.
var compilerFlags = []string{
	"-x", "c++", "-std=gnu++17", "-O2", "-shared", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE",
	"-fno-stack-protector", "-fcf-protection=none", "-fsanitize=alignment", "-fsanitize-undefined-trap-on-error",
}

type kernel struct {
	device   *Device
	entry    unsafe.Pointer
	argBytes int
}

// Kernel compiles the module, unless the user's cache has it.
func (d *Device) Kernel(module, name string) (cuda.Kernel, error) {
	mu.Lock()
	defer mu.Unlock()
	if modules[module] == nil {
		library, err := compile(module)
		if err != nil {
			return nil, err
		}
		if modules[module] = C.dlopen(cString(library), C.RTLD_NOW); modules[module] == nil {
			return nil, fmt.Errorf("open %s: %s", library, C.GoString(C.dlerror()))
		}
	}
	info := (*[3]C.int)(C.dlsym(modules[module], cString(name+"_info")))
	if info == nil {
		return nil, fmt.Errorf("%s.cu does not export it", module)
	}
	return &kernel{d, C.dlsym(modules[module], cString(name)), int(info[2])}, nil
}

func cString(s string) *C.char { return (*C.char)(unsafe.Pointer(&append([]byte(s), 0)[0])) }

func (k *kernel) ArgBytes() int { return k.argBytes }

func (k *kernel) Launch(gridX, gridY int, args []byte) error {
	if gridX < 1 || gridY < 1 || gridY >= 1<<16 {
		return fmt.Errorf("a card would refuse a grid of %d x %d", gridX, gridY)
	}
	if g := k.device.capturing; g != nil {
		kept := bytes.Clone(args)
		g.launches = append(g.launches, func() error { k.run(gridX, gridY, kept); return nil })
	} else {
		k.run(gridX, gridY, args)
	}
	return nil
}

func (k *kernel) LaunchTogether(gridX, gridY int, args []byte) error {
	if gridX*gridY > k.device.Card().SMs {
		return fmt.Errorf("a card could not hold %d x %d blocks at once", gridX, gridY)
	}
	return k.Launch(gridX, gridY, args)
}

func (k *kernel) run(gridX, gridY int, args []byte) {
	mu.Lock()
	defer mu.Unlock()
	C.call(k.entry, unsafe.Pointer(&args[0]), C.int(gridX), C.int(gridY))
}

// compile builds a module with the twin in place of ptx.cuh, and returns the library's path.
func compile(module string) (string, error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return "", err
	}
	cache = filepath.Join(cache, "llmd", "emu")
	if err := os.MkdirAll(cache, 0o755); err != nil {
		return "", err
	}
	scratch, err := os.MkdirTemp(cache, "build")
	if err != nil {
		return "", err
	}
	defer func() { _ = os.RemoveAll(scratch) }()

	digest := sha256.New()
	_, _ = fmt.Fprint(digest, compilerFlags)
	for _, source := range []struct {
		files   embed.FS
		pattern string
	}{{cuda.Sources, module + ".cu"}, {cuda.Sources, "*.cuh"}, {twin, "twin/*"}} {
		names, _ := fs.Glob(source.files, source.pattern)
		for _, name := range names {
			text, _ := source.files.ReadFile(name)
			digest.Write(text)
			if err := os.WriteFile(filepath.Join(scratch, path.Base(name)), text, 0o644); err != nil {
				return "", err
			}
		}
	}
	library := filepath.Join(cache, fmt.Sprintf("%s-%x.so", module, digest.Sum(nil)[:8]))
	if _, err := os.Stat(library); err == nil {
		return library, nil
	}
	compiler := exec.Command("c++", append(compilerFlags, module+".cu", "-o", "built.so")...)
	compiler.Dir = scratch
	if output, err := compiler.CombinedOutput(); err != nil {
		return "", fmt.Errorf("compile %s.cu as C++: %w\n%s", module, err, output)
	}
	return library, os.Rename(filepath.Join(scratch, "built.so"), library)
}
