// Package plan works out, from headers, options and a description of the
// device, every byte that a worker will hold. It reads no weight and needs no GPU.
package plan

import "github.com/llmd/llmd/quant"

// Kind is a kind of device.
type Kind string

// The kinds of device, as --device spells them.
const (
	CPU  Kind = "cpu"
	CUDA Kind = "cuda"
)

// Device describes where a model is to run.
type Device struct {
	Kind Kind
	Name string
	// Index is a card's number in NVML, and UUID names it to the CUDA driver.
	Index int
	UUID  string
	// TotalBytes and FreeBytes are the card's memory, or the host's.
	TotalBytes, FreeBytes int64
	// Threads is the number of CPU threads to compute on.
	Threads int
	// CPU is the processor beside a card. In a plan, its threads are the rank's share.
	CPU HostCPU `json:",omitzero"`
	// Host numbers the device's machine. Cards of one host that have the same Fabric,
	// other than 0, are joined by NVLink.
	Host   int `json:",omitempty"`
	Fabric int `json:",omitempty"`
}

// Limits bound what one step, and one sequence, may hold.
type Limits struct {
	// MaxModelLen bounds a sequence's prompt and output together.
	MaxModelLen int
	// MaxSeqs is the number of slots.
	MaxSeqs int
	// MaxStepTokens bounds a step's tokens, and MaxQueries its rows of logits.
	// MaxSeqs <= MaxQueries <= MaxStepTokens.
	MaxStepTokens, MaxQueries int
}

// Plan is what a worker carries out. It travels as JSON. Its device and its
// bytes are those of one rank: the first, unless it comes from [Plan.For].
type Plan struct {
	Device Device
	Split  Split `json:",omitzero"`
	Rank   int   `json:",omitempty"`
	// Ranks is empty where there is only one.
	Ranks []Part `json:",omitempty"`
	Limits
	// DType is the type of the dense matrices.
	DType quant.DType
	// Scheme quantises the layers' matrices at load, unless it is empty.
	Scheme quant.Scheme
	// Quantization describes the scheme, or the checkpoint's own format, for people.
	Quantization string
	// AllowQualityLoss keeps the check at load from refusing. Random weights imply it.
	AllowQualityLoss bool
	// CacheDType is DType, or quant.E4M3, E5M2 or Int8. An 8-bit cache keeps a float32
	// scale with each token's keys, and one with its values, for each head: the
	// checkpoint's, or else their largest magnitude over the type's (448, 57,344, 127).
	// A value is divided by its scale, clamped, and rounded to the nearest, ties to even.
	CacheDType quant.DType
	// Pages is the size of the pool that all Tables draw on.
	Pages  int
	Tables Tables
	// States is the size of the pool of recurrent states and their snapshots, which CacheBytes includes.
	States int `json:",omitempty"`
	// CacheTokens is the number of tokens that the cache holds, in texts of MaxModelLen.
	CacheTokens   int
	PrefixCaching bool
	// Eager turns CUDA graphs off.
	Eager bool

	// WeightBytes, BufferBytes and CacheBytes are allocated at load. ReserveBytes
	// is set aside for the driver, graphs and libraries, or for the Go runtime.
	WeightBytes, BufferBytes, CacheBytes, ReserveBytes int64
	// WeightBytesPerToken is what decoding one token reads: all but an untied embedding table, padding and the experts that it passes by.
	WeightBytesPerToken int64
	// CPUMoE is the number of layers whose experts run on the CPU. RAM is not among the bytes above.
	CPUMoE int `json:",omitempty"`
	RAM    RAM `json:",omitzero"`
	// Notes are whole sentences on what was chosen for the user.
	Notes []string
}

// TotalBytes returns all the memory that the worker may hold on its device.
func (p *Plan) TotalBytes() int64 { return p.part().TotalBytes() }
