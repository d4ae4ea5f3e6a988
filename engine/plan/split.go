package plan

// Split says how ranks share a model. Rank r is number r%Tensor of stage r/Tensor.
// The zero value is one rank.
type Split struct {
	// Tensor is the number of ranks that share each layer.
	Tensor int
	// Layers holds the number of layers in each stage of the pipeline.
	Layers []int
}

// Width returns the number of ranks in a stage.
func (s Split) Width() int { return max(s.Tensor, 1) }

// Stages returns the length of the pipeline.
func (s Split) Stages() int { return max(len(s.Layers), 1) }

// Size returns the number of ranks.
func (s Split) Size() int { return s.Width() * s.Stages() }

// Stage returns a rank's stage.
func (s Split) Stage(rank int) int { return rank / s.Width() }

// Samples reports whether a rank is in the last stage. Each of those gets all the logits.
func (s Split) Samples(rank int) bool { return s.Stage(rank) == s.Stages()-1 }

// StepsInFlight is the most steps that may be launched and not collected: one for
// each stage, and one that waits. A windowed layer has room for that many.
func (s Split) StepsInFlight() int { return s.Stages() + 1 }

// Part is what differs between the plans of a group's ranks.
type Part struct {
	Device                                             Device
	WeightBytes, BufferBytes, CacheBytes, ReserveBytes int64
	WeightBytesPerToken                                int64
	RAM                                                RAM `json:",omitzero"`
}

// TotalBytes returns all the memory that the rank may hold on its device.
func (p Part) TotalBytes() int64 {
	return p.WeightBytes + p.BufferBytes + p.CacheBytes + p.ReserveBytes
}

func (p *Plan) part() Part {
	return Part{p.Device, p.WeightBytes, p.BufferBytes, p.CacheBytes, p.ReserveBytes, p.WeightBytesPerToken, p.RAM}
}

// Parts returns each rank's part, also where there is only one.
func (p *Plan) Parts() []Part {
	if len(p.Ranks) == 0 {
		return []Part{p.part()}
	}
	return p.Ranks
}

// For returns the plan as one rank carries it out.
func (p *Plan) For(rank int) *Plan {
	q, part := *p, p.Parts()[rank]
	q.Rank, q.Device, q.WeightBytesPerToken, q.RAM = rank, part.Device, part.WeightBytesPerToken, part.RAM
	q.WeightBytes, q.BufferBytes, q.CacheBytes, q.ReserveBytes = part.WeightBytes, part.BufferBytes, part.CacheBytes, part.ReserveBytes
	return &q
}

// seenBy is like For, for a plan in the making, which lists even a lone rank.
func (p *Plan) seenBy(rank int) *Plan {
	q := p.For(rank)
	if len(q.Ranks) == 1 {
		q.Ranks = nil
	}
	return q
}
