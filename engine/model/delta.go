package model

// deltaKeys describe layers of the gated delta rule.
type deltaKeys struct {
	// FullEvery is the distance between attention layers, where layer_types is absent.
	FullEvery   count `json:"full_attention_interval"`
	KeyHeads    count `json:"linear_num_key_heads"`
	ValueHeads  count `json:"linear_num_value_heads"`
	KeyDim      count `json:"linear_key_head_dim"`
	ValueDim    count `json:"linear_value_head_dim"`
	SharedInner count `json:"shared_expert_intermediate_size"`
}
