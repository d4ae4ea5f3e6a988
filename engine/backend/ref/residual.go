package ref

import "math"

// AddNormed returns gain * (x + RMSNorm(delta)). The gain has one entry, or none.
func AddNormed(x, delta, scale, gain []float32, eps float32) []float32 {
	y := Add(x, RMSNorm(delta, scale, eps))
	if gain != nil {
		return Scale(y, gain[0], 0)
	}
	return y
}

// Scale returns x times a factor, which a limit other than zero then caps softly.
func Scale(x []float32, by, limit float32) []float32 {
	y := make([]float32, len(x))
	for i := range y {
		if y[i] = x[i] * by; limit != 0 {
			y[i] = limit * float32(math.Tanh(float64(y[i])/float64(limit)))
		}
	}
	return y
}

// Beside returns rows of [gates | ups], with as many columns of ups as gates has, from first on.
func Beside(gates, ups []float32, width, first int) (y []float32) {
	rows := len(gates) / width
	for t := range rows {
		y = append(append(y, row(gates, t, width)...), row(ups, t, len(ups)/rows)[first:][:width]...)
	}
	return y
}
