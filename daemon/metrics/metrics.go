// Package metrics describes the daemon to Prometheus.
package metrics

import (
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/llmd/llmd/daemon/lifecycle"
	"github.com/llmd/llmd/daemon/pipeline"
	"github.com/llmd/llmd/engine/step"
)

// modelLabel is vLLM's, so that one dashboard variable serves both.
const modelLabel = "model_name"

// Metrics serves the figures of the models, and of the requests that it has observed.
type Metrics struct {
	http.Handler
	requests                    *prometheus.CounterVec
	firstToken, perToken, total *prometheus.HistogramVec
}

// New returns metrics that ask for the models at each scrape.
func New(models func() []lifecycle.Status) *Metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector(models), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	seconds := func(name, help string, shortest float64) *prometheus.HistogramVec {
		return promauto.With(registry).NewHistogramVec(prometheus.HistogramOpts{
			Name: name, Help: help, Buckets: prometheus.ExponentialBuckets(shortest, 2, 16),
		}, []string{modelLabel})
	}
	return &Metrics{
		Handler: promhttp.HandlerFor(registry, promhttp.HandlerOpts{}),
		requests: promauto.With(registry).NewCounterVec(prometheus.CounterOpts{
			Name: "llmd_requests_total", Help: "Requests that reached a model, by how they ended.",
		}, []string{modelLabel, "finish_reason"}),
		firstToken: seconds("llmd_time_to_first_token_seconds", "From a request's arrival to its first token.", 0.002),
		perToken:   seconds("llmd_time_per_output_token_seconds", "A request's mean time for each token after its first.", 0.00025),
		total:      seconds("llmd_request_duration_seconds", "From a request's arrival to its last token.", 0.02),
	}
}

var finishReasons = map[pipeline.Finish]string{
	pipeline.Unfinished: "abort", pipeline.FinishStop: "stop", pipeline.FinishLength: "length", pipeline.FinishToolCalls: "tool_calls",
}

// Observe counts a request that has ended.
func (m *Metrics) Observe(s pipeline.Summary) {
	m.requests.WithLabelValues(s.Model, finishReasons[s.Finish]).Inc()
	if s.CompletionTokens > 0 {
		m.firstToken.WithLabelValues(s.Model).Observe(s.FirstToken.Seconds())
	}
	if steps := float64(s.CompletionTokens)/float64(s.Choices) - 1; steps > 0 { // choices are drawn side by side
		m.perToken.WithLabelValues(s.Model).Observe((s.Total - s.FirstToken).Seconds() / steps)
	}
	if s.Finish != pipeline.Unfinished {
		m.total.WithLabelValues(s.Model).Observe(s.Total.Seconds())
	}
}

// figure is a number that each model has.
type figure struct {
	kind prometheus.ValueType
	help string
	of   func(lifecycle.Status) float64
	// names after the first are vLLM's, which the routers of Kubernetes' inference gateway and of llm-d read.
	names []string
}

const gauge, counter = prometheus.GaugeValue, prometheus.CounterValue

var figures = []figure{
	{gauge, "Requests in the batch.", func(s lifecycle.Status) float64 { return float64(s.Counters.Running) },
		[]string{"llmd_requests_running", "vllm:num_requests_running"}},
	{gauge, "Requests in the queue.", func(s lifecycle.Status) float64 { return float64(s.Counters.Waiting) },
		[]string{"llmd_requests_waiting", "vllm:num_requests_waiting"}},
	{gauge, "The share of the cache that requests hold.", func(s lifecycle.Status) float64 {
		return float64(s.Counters.PagesUsed) / float64(max(s.Counters.PagesTotal, 1))
	}, []string{"llmd_cache_usage_ratio", "vllm:kv_cache_usage_perc", "vllm:gpu_cache_usage_perc"}},
	{gauge, "The memory that a model holds.", func(s lifecycle.Status) float64 { return float64(s.MemoryBytes) },
		[]string{"llmd_model_memory_bytes"}},
	{counter, "Tokens of prompts.", func(s lifecycle.Status) float64 { return float64(s.Counters.Prompt) },
		[]string{"llmd_prompt_tokens_total"}},
	{counter, "Tokens of prompts that came from the prefix cache.", func(s lifecycle.Status) float64 { return float64(s.Counters.Cached) },
		[]string{"llmd_cached_tokens_total"}},
	{counter, "Tokens of answers.", func(s lifecycle.Status) float64 { return float64(s.Counters.Output) },
		[]string{"llmd_output_tokens_total"}},
	{counter, "Times that a request gave up its pages to another.", func(s lifecycle.Status) float64 { return float64(s.Counters.Preemptions) },
		[]string{"llmd_preemptions_total"}},
	{counter, "The GPU's time in steps, by its own clock.", func(s lifecycle.Status) float64 { return s.Counters.Busy.Seconds() },
		[]string{"llmd_gpu_busy_seconds_total"}},
	{counter, "The GPU's time between steps while there were requests to run.", func(s lifecycle.Status) float64 { return s.Counters.Stalled.Seconds() },
		[]string{"llmd_gpu_stalled_seconds_total"}},
	{counter, "Times that a model's worker was replaced.", func(s lifecycle.Status) float64 { return float64(s.Counters.Restarts) },
		[]string{"llmd_worker_restarts_total"}},
}

var (
	stateInfo = prometheus.NewDesc("llmd_model_state", "1 for the state that a model is in.", []string{modelLabel, "state"}, nil)
	cacheInfo = prometheus.NewDesc("vllm:cache_config_info", "The size of a model's cache.", []string{modelLabel, "block_size", "num_gpu_blocks"}, nil)
)

// collector is unchecked, since its models come and go.
type collector func() []lifecycle.Status

func (collector) Describe(chan<- *prometheus.Desc) {}

func (models collector) Collect(out chan<- prometheus.Metric) {
	for _, s := range models() {
		out <- prometheus.MustNewConstMetric(stateInfo, gauge, 1, s.Name, string(s.State))
		if s.Plan != nil {
			out <- prometheus.MustNewConstMetric(cacheInfo, gauge, 1, s.Name, strconv.Itoa(step.PageSize), strconv.Itoa(s.Plan.CacheTokens/step.PageSize))
		}
		for _, f := range figures {
			for i, name := range f.names {
				// A router takes any one series for the host's, so a model that holds no memory has none.
				if i == 0 || s.Plan != nil {
					out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, f.help, []string{modelLabel}, nil), f.kind, f.of(s), s.Name)
				}
			}
		}
	}
}
