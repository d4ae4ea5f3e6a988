// Package tiles arranges packed matrices as the CPU kernels read them. It is pure
// Go, so that a plan can be made without the kernels.
//
// A tile holds 32 rows side by side, so each lane of a vector serves one row and
// the whole tile is one stream:
//
//	32 row scales, then for each group: 32 scales, 32 zeros, and its units
//
// A unit is the codes of 16 columns. Integer and table codes are multiplied in
// pairs, so a row's even and odd columns make two streams of bits, which fill the
// low and the high halves of its 32-bit words; those of an odd width end in a byte each.
// The codes of a wider float are one stream, in 16-bit words. The unit holds word
// 0 of every row, then word 1, and so on. Missing rows and columns are zero.
package tiles

import (
	"bytes"
	"encoding/binary"
	"math"

	"github.com/llmd/llmd/quant"
)

const (
	// Rows is the height of a tile.
	Rows = 32
	// Unit is the number of columns whose codes lie together.
	Unit = 16

	maxBlock = 128
	// A table's 14-bit entries leave a block's sum room for fewer products.
	maxTableBlock = 64
)

// Paired reports whether codes of this type are multiplied as pairs of 16-bit integers.
func Paired(code quant.DType) bool { return code.Integer() || code.Bits() == 4 }

// Block returns the number of columns that are summed before any scale is applied.
// It divides the group.
func Block(l quant.Layout) int {
	block := maxBlock
	if l.Code == quant.Table4 {
		block = maxTableBlock
	}
	for l.Group%block != 0 {
		block -= Unit
	}
	return block
}

// InputBytes returns the size of one token's inputs, once prepared for a matrix in
// this layout: int16s with a scale and a sum for each block, or else float32s. For a
// dense matrix AMX takes each input as three bfloat16s.
func InputBytes(l quant.Layout, cols int) int {
	if l.Code.Dense() {
		return 6 * cols
	}
	bytes := 4 * Unit * ceilDiv(cols, Unit)
	if Paired(l.Code) {
		bytes = bytes/2 + 8*ceilDiv(cols, Block(l))
	}
	// An odd number of cache lines keeps neighbouring tokens out of each other's sets.
	return (ceilDiv(bytes, 64) | 1) * 64
}

// Packing is the CPU's plan.Packing.
type Packing struct{}

// TileRows returns [Rows].
func (Packing) TileRows() int { return Rows }

// Bytes returns the size of the tiles that hold that many rows.
func (Packing) Bytes(l quant.Layout, rows, cols int) int64 {
	row := 4 + l.Fields(cols).Groups*(l.Scale.Size()+l.Zero.Size()) + ceilDiv(cols, Unit)*2*l.Code.Bits()
	return int64(ceilDiv(rows, Rows)) * Rows * int64(row)
}

// Pack fills dst with the tiles of the rows in src.
func (p Packing) Pack(dst, src []byte, l quant.Layout, rows, cols int) {
	f, tileBytes := l.Fields(cols), int(p.Bytes(l, Rows, cols))
	scaleSize, zeroSize, bits := l.Scale.Size(), l.Zero.Size(), l.Code.Bits()
	length := ceilDiv(cols, Unit) * 2 * bits
	codes := make([]byte, length, length+4) // sortPairs takes two words at a time
	groupBytes := len(codes)
	if l.Group > 0 {
		groupBytes = l.Group / Unit * 2 * bits
	}
	// A row's part of each field lies this far from that of the last group.
	stride := Rows * (scaleSize + zeroSize + groupBytes)
	clear(dst[rows/Rows*tileBytes:])
	for n := range rows {
		row, tile, lane := src[n*f.Bytes:][:f.Bytes], dst[n/Rows*tileBytes:], n%Rows
		copy(tile[4*lane:], row[f.RowScale:])
		if l.Code == quant.E4M3 && holdsNaN(row[:cols]) || l.Scale == quant.E4M3 && holdsNaN(row[f.Scales:][:f.Groups]) {
			// The kernels would read that code as a number.
			binary.LittleEndian.PutUint32(tile[4*lane:], math.Float32bits(float32(math.NaN())))
		}
		scales := tile[4*Rows:]
		zeros := scales[Rows*scaleSize:]
		units := zeros[Rows*zeroSize:]
		spreadField(scales[lane*scaleSize:], row[f.Scales:][:f.Groups*scaleSize], scaleSize, stride)
		spreadField(zeros[lane*zeroSize:], row[f.Zeros:][:f.Groups*zeroSize], zeroSize, stride)
		clear(codes[copy(codes, row[:f.Scales]):])
		switch {
		case l.Code == quant.Int3 || l.Code == quant.Int5 || l.Code == quant.Int6:
			for g := range f.Groups {
				spreadUneven(units[g*stride:], lane, codes[g*groupBytes:min((g+1)*groupBytes, len(codes))], bits)
			}
		case Paired(l.Code):
			sortPairs(codes, bits)
			spreadWords(units[4*lane:], codes, 4, groupBytes, stride)
		default:
			spreadWords(units[2*lane:], codes, 2, groupBytes, stride)
		}
	}
}

// spreadField copies values of that size to places that are a stride apart.
func spreadField(dst, values []byte, size, stride int) {
	for first := range size {
		for from, to := first, first; from < len(values); from, to = from+size, to+stride {
			dst[to] = values[from]
		}
	}
}

func holdsNaN(e4m3 []byte) bool {
	return bytes.IndexByte(e4m3, 0x7f) >= 0 || bytes.IndexByte(e4m3, 0xff) >= 0
}

// spreadWords places a row's words of 2 or 4 bytes, each after the last of every row.
func spreadWords(dst, codes []byte, size, groupBytes, stride int) {
	for to, left := 0, groupBytes; len(codes) > 0; codes, to = codes[size:], to+Rows*size {
		if size == 4 {
			*(*[4]byte)(dst[to:]) = [4]byte(codes)
		} else {
			*(*[2]byte)(dst[to:]) = [2]byte(codes)
		}
		if left -= size; left == 0 {
			to, left = to+stride-Rows*groupBytes, groupBytes
		}
	}
}

// sortPairs sorts each word's codes of 2, 4 or 8 bits into even and odd ones, by
// swapping the middle two of every four pieces while the pieces double in size.
func sortPairs(codes []byte, bits int) {
	for codes = codes[:ceilDiv(len(codes), 8)*8]; len(codes) >= 8; codes = codes[8:] {
		words := binary.LittleEndian.Uint64(codes)
		if bits == 2 {
			words = swapBits(words, 0x0c0c0c0c0c0c0c0c, 2)
		}
		if bits <= 4 {
			words = swapBits(words, 0x00f000f000f000f0, 4)
		}
		binary.LittleEndian.PutUint64(codes, swapBits(words, 0x0000ff000000ff00, 8))
	}
}

// swapBits exchanges the bits under mask with those that far above them.
func swapBits(words, mask, distance uint64) uint64 {
	differ := (words ^ words>>distance) & mask
	return words ^ differ ^ differ<<distance
}

// spreadUneven sorts and places a group of codes that straddle bytes.
func spreadUneven(dst []byte, lane int, codes []byte, bits int) {
	mask := uint64(1)<<bits - 1
	for at := 0; at < len(codes); at += 2 * bits {
		var unit [16]byte
		copy(unit[:], codes[at:at+2*bits])
		first, second := binary.LittleEndian.Uint64(unit[:]), binary.LittleEndian.Uint64(unit[bits:])
		var even, odd uint64
		for bit := 0; bit < 4*bits; bit, first, second = bit+bits, first>>(2*bits), second>>(2*bits) {
			even |= (first&mask | second&mask<<(4*bits)) << bit
			odd |= (first>>bits&mask | second>>bits&mask<<(4*bits)) << bit
		}
		for word := 0; word < bits/2; word, even, odd = word+1, even>>16, odd>>16 {
			binary.LittleEndian.PutUint32(dst[Rows*(at+4*word)+4*lane:], uint32(even&0xffff|odd<<16))
		}
		if bits%2 == 1 {
			binary.LittleEndian.PutUint16(dst[Rows*(at+2*bits-2)+2*lane:], uint16(even|odd<<8))
		}
	}
}

func ceilDiv(a, b int) int { return (a + b - 1) / b }
