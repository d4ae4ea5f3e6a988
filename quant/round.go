package quant

import "math"

// Max returns the largest finite value of a small float, and how far an integer
// reaches above its default zero point: 127 for Int8.
func (t DType) Max() float32 {
	switch {
	case t.Integer():
		return float32(int(1)<<(t.Bits()-1) - 1)
	case t == E4M3:
		return 448
	case t == E5M2:
		return 57344
	}
	return t.Value(1<<(t.Bits()-1) - 1)
}

// Nearest returns the code of a small float whose value is nearest to x, the even
// one in a tie. It saturates. NaN stays NaN in the two 8-bit types, which have one.
func (t DType) Nearest(x float32) uint32 {
	if x != x && t.Bits() == 8 {
		return 0x7f
	}
	return t.rounder().nearest(math.Float32bits(x))
}

// rounder holds a small float's constants, so that a loop can inline its rounding.
type rounder struct {
	// largest and minNormal are bit patterns of float32.
	largest, minNormal uint32
	// dropped counts the mantissa bits that float32 has and this type lacks.
	dropped, signAt uint32
}

func (t DType) rounder() rounder {
	signAt, mantissa := uint32(t.Bits()-1), uint32(t.Mantissa())
	bias := uint32(1)<<(signAt-mantissa-1) - 1
	return rounder{math.Float32bits(t.Max()), (128 - bias) << 23, 23 - mantissa, signAt}
}

// nearest takes a float32's bits. It adds a power of two whose last place is the result's, so the sum does the rounding.
func (r rounder) nearest(bits uint32) uint32 {
	size := min(bits&^signBit, r.largest)
	exponent := max(size&infinity, r.minNormal)
	power := exponent + r.dropped<<23
	steps := math.Float32bits(math.Float32frombits(size)+math.Float32frombits(power)) - power
	return bits>>31<<(r.signAt&31) | (steps + (exponent-r.minNormal)>>(r.dropped&31))
}

// largestMagnitude returns NaN if x holds one.
func largestMagnitude(x []float32) float32 {
	var most, other uint32 // doubled, which drops the sign
	for ; len(x) >= 4; x = x[4:] {
		most = max(most, max(math.Float32bits(x[0])<<1, math.Float32bits(x[1])<<1))
		other = max(other, max(math.Float32bits(x[2])<<1, math.Float32bits(x[3])<<1))
	}
	for _, v := range x {
		most = max(most, math.Float32bits(v)<<1)
	}
	return math.Float32frombits(max(most, other) >> 1)
}

// RoundScaled replaces x by what Int8 or a small float keeps of it: each value is
// divided by scale, clamped to ±Max, rounded to the nearest (ties to even) and
// multiplied back. A scale of 0 stands for x's largest magnitude over Max. This is
// what an 8-bit cache does to the keys, or the values, of one token and head.
func (t DType) RoundScaled(x []float32, scale float32) {
	limit := t.Max()
	if scale == 0 {
		if scale = largestMagnitude(x) / limit; scale == 0 {
			return
		}
	}
	for i, v := range x {
		if t.Integer() {
			x[i] = float32(math.RoundToEven(float64(max(-limit, min(v/scale, limit))))) * scale
		} else {
			x[i] = t.Value(t.Nearest(v/scale)) * scale
		}
	}
}

// Apply prepares one token's inputs in place. It rotates them, and then, for a
// device that rounds inputs, rounds them and scales them back.
func (in Inputs) Apply(x []float32, round bool) {
	Hadamard(x, in.Rotate)
	if round && in.Round != "" {
		in.Round.RoundScaled(x, in.Scale)
	}
}

// hadamardSigns keep an offset that a whole run shares from gathering in one value. They are
// random bits, picked for a transform without a high peak at any length of run.
var hadamardSigns = func() (signs [128]float32) {
	for i := range signs {
		signs[i] = float32(1 - int([...]uint32{0xb1ebb8b7, 0xfc8f5910, 0x98286a6b, 0x4c8221c9}[i/32]>>(i%32)&1)*2)
	}
	return signs
}()

// Hadamard multiplies each run of x by Sylvester's Hadamard matrix over its square root, with
// fixed signs before and after it. That is its own inverse. A run is a power of two from 16 to 128; 0 does nothing.
func Hadamard(x []float32, run int) {
	if run == 0 {
		return
	}
	norm := float32(1 / math.Sqrt(float64(run)))
	for ; len(x) > 0; x = x[run:] {
		for i := 0; i < run; i += 8 { // the first three stages stay in registers
			v, s := (*[8]float32)(x[i:]), (*[8]float32)(hadamardSigns[i:])
			a, b, c, d := butterfly(v[0]*s[0], v[1]*s[1], v[2]*s[2], v[3]*s[3])
			e, f, g, h := butterfly(v[4]*s[4], v[5]*s[5], v[6]*s[6], v[7]*s[7])
			v[0], v[1], v[2], v[3], v[4], v[5], v[6], v[7] = a+e, b+f, c+g, d+h, a-e, b-f, c-g, d-h
		}
		span := 8
		for ; 4*span <= run; span *= 4 {
			for at := 0; at < run; at += 4 * span {
				a, b, c, d := x[at:][:span], x[at+span:][:span], x[at+2*span:][:span], x[at+3*span:][:span]
				for i := range a {
					a[i], b[i], c[i], d[i] = butterfly(a[i], b[i], c[i], d[i])
				}
			}
		}
		if span < run {
			a, b := x[:span], x[span:][:span]
			for i := range a {
				a[i], b[i] = a[i]+b[i], a[i]-b[i]
			}
		}
		for i, sign := range hadamardSigns[:run] {
			x[i] *= sign * norm
		}
	}
}

// butterfly is the Hadamard transform of four values, unscaled.
func butterfly(a, b, c, d float32) (float32, float32, float32, float32) {
	a, b, c, d = a+b, a-b, c+d, c-d
	return a + c, b + d, a - c, b - d
}
