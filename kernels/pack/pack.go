package pack

import (
	"encoding/binary"
	"math"

	"github.com/llmd/llmd/quant"
)

var le = binary.LittleEndian

// Pack fills dst, which has f.Bytes(rows, cols) bytes, from packed rows in f.Layout.
func (f *Format) Pack(dst, src []byte, rows, cols int) {
	clear(dst)
	fields, pitch := f.Layout.Fields(cols), f.Pitch(cols)
	// A row's codes are copied to where whole records of them, and a word more, can be read.
	codes := make([]byte, roundUp(cols, RecordCols)*f.Layout.Code.Bits()/8+8)
	scales := f.newScaler(cols)
	for n := range rows {
		row := src[n*fields.Bytes:][:fields.Bytes]
		if f.RowMajor() {
			f.packRow(dst[n*pitch:][:pitch], row[:cols], fields.RowScaleOf(row))
			continue
		}
		tile := dst[n/TileRows*pitch:][:pitch]
		copy(codes, row[:fields.Scales])
		f.packCodes(tile, codes, n%TileRows, cols)
		rowScale := scales.normalise(row)
		scales.pack(tile, n%TileRows)
		le.PutUint32(tile[pitch-4*(TileRows-n%TileRows):], math.Float32bits(rowScale))
	}
}

func (f *Format) packRow(dst, codes []byte, scale float32) {
	copy(dst, codes)
	if f.Layout.Code == quant.Int8 {
		for i := 0; i < len(codes); i += 8 {
			le.PutUint64(dst[i:], le.Uint64(dst[i:])^0x8080808080808080)
		}
	}
	le.PutUint32(dst[len(dst)-4:], math.Float32bits(scale))
}

// packCodes deals a row's runs of 16 codes to their lanes. Of a lane's words, whole
// fours lie together for one load, and the rest a word to a lane.
func (f *Format) packCodes(tile, codes []byte, row, cols int) {
	bits, isTable, lane, lower := f.Layout.Code.Bits(), f.Layout.Code == quant.Table4, row%8*4, row/8
	var narrow narrowDealer
	if bits < 8 && bits != 4 {
		narrow = narrowDealerOf(bits, lane, lower)
	}
	for chunk := range roundUp(cols, RecordCols) / 64 {
		to, from := tile[chunk/2*f.RecordBytes+chunk%2*128*bits:][:128*bits], codes[chunk*8*bits:]
		switch {
		case isTable:
			for t := range 4 {
				le.PutUint64(to[16*(lane+t)+8*lower:], le.Uint64(from[8*t:]))
			}
		case bits == 4:
			lanes, runs := (*[56]byte)(to[16*lane+8*lower:]), (*[32]byte)(from)
			le.PutUint64(lanes[0:], unzipNibbles(le.Uint64(runs[0:])))
			le.PutUint64(lanes[16:], unzipNibbles(le.Uint64(runs[8:])))
			le.PutUint64(lanes[32:], unzipNibbles(le.Uint64(runs[16:])))
			le.PutUint64(lanes[48:], unzipNibbles(le.Uint64(runs[24:])))
		case bits == 8:
			lanes, runs := (*[64]byte)(to[512*lower+16*lane:]), (*[64]byte)(from)
			for i := 0; i <= 56; i += 8 {
				le.PutUint64(lanes[i:i+8], unzipBytes(le.Uint64(runs[i:i+8])))
			}
		case bits < 8:
			narrow.deal(to, from)
		default:
			for t := range 4 {
				dealRun(to, from[2*bits*t:], bits, lane+t, lower)
			}
		}
	}
}

// swap exchanges the bits under mask with those that lie distance above them.
func swap(x, mask uint64, distance int) uint64 {
	differ := (x ^ x>>distance) & mask
	return x ^ differ ^ differ<<distance
}

// unzipBytes moves the even bytes of each word to its low half, and the odd ones to its high half.
func unzipBytes(x uint64) uint64 { return swap(x, 0x0000ff000000ff00, 8) }

func unzipNibbles(x uint64) uint64 { return unzipBytes(swap(x, 0x00f000f000f000f0, 4)) }

// streamPlace returns where a chunk has a byte of a lane's even stream. That of the odd one is two further.
func streamPlace(bits, lane, at int) int {
	word := at / 2
	if word < bits/4*4 {
		return word/4*512 + 16*lane + word%4*4 + at%2
	}
	return 128*word + 4*lane + at%2
}

// narrowDealer is dealRun for a row's four runs of a chunk, where eight codes fit in a word.
type narrowDealer struct {
	bits           uint
	singles, pairs uint64
	places         [4][8]uint16
}

func narrowDealerOf(bits, lane, lower int) narrowDealer {
	twice := uint64(1 | 1<<(4*bits))
	d := narrowDealer{bits: uint(bits), singles: (1<<bits - 1) * twice, pairs: 1<<(2*bits) - 1}
	for t := range d.places {
		for i := range bits {
			d.places[t][i] = uint16(streamPlace(bits, lane+t, lower*bits+i))
		}
	}
	return d
}

// evenCodes closes up the first of eight codes, the third, the fifth and the seventh.
func (d *narrowDealer) evenCodes(x uint64) uint64 {
	x = x&d.singles | x>>(2*d.bits&63)&d.singles<<(d.bits&63)
	return x&d.pairs | x>>(4*d.bits&63)&d.pairs<<(2*d.bits&63)
}

func (d *narrowDealer) deal(chunk, runs []byte) {
	bits := d.bits & 7
	for t := range uint(4) {
		first, second := le.Uint64(runs[2*bits*t:]), le.Uint64(runs[2*bits*t+bits:])
		even := d.evenCodes(first) | d.evenCodes(second)<<(4*bits)
		odd := d.evenCodes(first>>bits) | d.evenCodes(second>>bits)<<(4*bits)
		for _, place := range d.places[t][:bits] {
			chunk[place], chunk[place+2] = byte(even), byte(odd)
			even, odd = even>>8, odd>>8
		}
	}
}

// dealRun appends a run's even and odd codes to the two streams of a lane, a byte at a time.
func dealRun(chunk, run []byte, bits, lane, lower int) {
	var streams uint64 // the even one in the low word
	mask, have, at := uint64(1)<<bits-1, 0, lower*bits
	for i := range 8 {
		pair := le.Uint64(run[2*i*bits/8:]) >> (2 * i * bits % 8)
		streams |= (pair&mask | pair>>bits&mask<<32) << have
		for have += bits; have >= 8; have, at = have-8, at+1 {
			place := streamPlace(bits, lane, at)
			chunk[place], chunk[place+2] = byte(streams), byte(streams>>32)
			streams = streams >> 8 & 0x00ffffff00ffffff
		}
	}
}
