package cuda

// [Queue.SumWords] writes SumsPerRun sums for each run of SumRunBytes.
const SumRunBytes, SumsPerRun = 64 << 10, 8

// SumWords adds up the 32-bit words of some runs. Its speed is the card's bandwidth.
func (q *Queue) SumWords(sums, words Ptr, runs int) {
	type args struct{ sums, words Ptr }
	launch(q, kernelName{module: "bandwidth", name: "sum_words"}, runs, 1, args{sums, words})
}
