# The public API of llmd. Connect to the daemon's Unix socket with two-party
# Cap'n Proto RPC; the bootstrap capability is a Daemon.
#
# This file only grows. Expect fields, enumerants and union members that you do
# not know, and skip them. An empty text or a zero selects the default, except
# where zero means something: those fields are an OptionalInt or an OptionalFloat.
@0xb579dff2010a52b3;

using Go = import "go.capnp";
$Go.package("schema");
$Go.import("github.com/llmd/llmd/schema");

const maxMessageBytes :UInt64 = 33554432;
# The daemon closes a connection that sends it a larger message.

interface Daemon {
  # Calls on one connection run side by side. Cancelling a call, or closing the
  # connection, stops its work. A failure comes back as the `error` of a result;
  # an exception means that the connection or the protocol broke.
  #
  # The kernel says who is calling. load, pull, unload, importModel, remove, reload
  # and diagnose take the daemon's owner, root or a member of its admin group.

  version @0 () -> (version :Text);

  load @1 (request :LoadRequest, progress :ProgressSink) -> (result :LoadResult);
  # Returns when the model is ready, at once if the same request has already
  # loaded the same files. `progress` may be null.
  #
  # A model that has the name is replaced: new requests go to the new one, and
  # running ones finish on the old. If the load fails, the old one stays. To take
  # the name of a model from another source, the request must set `name`.

  pull @2 (request :PullRequest, progress :ProgressSink) -> (result :PullResult);
  # Downloads a model into the hub cache. `progress` may be null.

  unload @3 (name :Text, now :Bool) -> (result :UnloadResult);
  # Refuses new requests, lets the model's others finish, or fails them if `now` is
  # set, and returns when its memory is free. The unload goes on if the caller leaves.

  status @4 () -> (result :StatusResult);

  tokenize @5 (request :TokenizeRequest) -> (result :TokenizeResult);

  detokenize @6 (request :DetokenizeRequest) -> (result :DetokenizeResult);

  generate @7 (request :GenerateRequest, sink :ChunkSink) -> (result :GenerateResult);
  # Streams an answer to `sink`, and returns after the last write has returned.
  # It waits for a model that is loading or recovering, and loads one on standby.

  list @8 () -> (result :ListResult);
  # The models on the daemon's disk.

  remove @9 (name :Text) -> (result :RemoveResult);
  # Deletes a StoredModel, by its name or its path. One that is in use is refused.

  importModel @10 (request :ImportRequest, progress :ProgressSink) -> (result :ImportResult);
  # Copies a model into the daemon's own folder, with reflinks where the file system
  # has them. It is for a load of a path that failed as notFound or permissionDenied
  # in the field "model", though the client can read it. Files that were imported
  # before, and have not changed, are not copied again. `progress` may be null.

  reload @11 () -> (result :ReloadResult);
  # Reads the config file again, and returns once it is in force. The loads that it
  # calls for go on after that. A bad file is refused, and nothing changes.

  diagnose @12 () -> (result :DiagnoseResult);
  # Checks the driver, the cards, the workers and the folders from where the daemon
  # stands, and runs a small model on each device. It takes a few seconds.
}

struct OptionalInt {
  # A null pointer reads as unset.
  union {
    unset @0 :Void;
    value @1 :Int64;
  }
}

struct OptionalFloat {
  # A null pointer reads as unset.
  union {
    unset @0 :Void;
    value @1 :Float64;
  }
}

# Errors -----------------------------------------------------------------------

struct Error {
  code @0 :ErrorCode;
  message @1 :Text;
  # For people: the cause and the next step. Its wording may change.
  field @2 :Text;
  # The request's field at fault, if there is one, as this file spells it: "topP".
}

enum ErrorCode {
  internal @0;           # A fault in llmd. Treat a code that you do not know as this one.
  invalidArgument @1;    # A value in the request is wrong.
  notFound @2;           # No such loaded model, folder, repository or revision.
  alreadyExists @3;      # The name is in use.
  unsupported @4;        # An architecture, format or option that llmd does not run.
  invalidModel @5;       # The checkpoint is incomplete, damaged or inconsistent.
  doesNotFit @6;         # The model needs more memory than there is.
  contextOverflow @7;    # The prompt is too long for the model's context.
  permissionDenied @8;   # A file cannot be read, or the hub refused the token.
  unavailable @9;        # The model, device, hub or daemon cannot serve now. A retry may work.
  workerFailed @10;      # The model's process failed.
  cancelled @11;
  limitExceeded @12;     # The request is too large, or there are too many.
  tooLossy @13;          # The load failed its QualityCheck.
  inUse @14;             # A model needs the files.
}

# Loading ----------------------------------------------------------------------

struct LoadRequest {
  model @0 :Text;
  # An absolute path, or a hub name: "org/name" or "org/name@revision".
  name @1 :Text;
  # What requests will call the model. The default is the hub name or the folder's name.
  options @2 :LoadOptions;
  dryRun @3 :Bool;
  # Make the plan from the config and the headers, and load nothing.
  hub @4 :HubAccess;
  pin @5 :Bool;
  # Never evict the model, nor shrink its cache.
  keepAliveSeconds @6 :OptionalFloat;
  # Put the model on standby when it has been idle this long. A negative time, like
  # the default, keeps it until another model needs the room. To load a model again
  # with another `pin` or `keepAliveSeconds` changes only those.
  aliases @7 :List(Text);
  # Further names that requests may use. They too change without a new load.
  cardBytes @8 :List(UInt64);
  # For a dry run: plan for idle cards of these sizes, in place of the machine's.
}

struct LoadOptions {
  # The names are vLLM's. An option that cannot be honoured is refused, never ignored.

  device @0 :Text;                   # "auto", "cpu" or "cuda".
  gpus @1 :List(UInt32);             # The cards to use, numbered as in Status.gpus. One may come twice.
  dtype @2 :Text;                    # "auto", "bfloat16", "float16" or "float32".
  maxModelLen @3 :UInt32;            # Prompt and output together. The default is the longest that fits.
  maxNumSeqs @4 :UInt32;             # Requests that run at once.
  maxNumBatchedTokens @5 :UInt32;    # Tokens in one step.
  enforceEager @6 :Bool;             # No CUDA graphs.
  gpuMemoryUtilization @7 :Float64;  # The share of the card's memory to fill, in (0, 1].
  kvCacheMemory @8 :UInt64;          # The cache's size in bytes.
  kvCacheDtype @9 :Text;             # "auto", "fp8", "fp8_e4m3", "fp8_e5m2" or "int8".
  quantization @10 :Text;
  # What to make of a 16-bit checkpoint: "fp8", "int8", "w8a8", "int4", "nf4", "fp4",
  # "fp6" or "fp12". vLLM's and Aphrodite's names work too. A quantised checkpoint needs none.
  tensorParallelSize @11 :UInt32;
  pipelineParallelSize @12 :UInt32;
  disablePrefixCaching @13 :Bool;
  loadFormat @14 :Text;
  # "auto", or "dummy" for random weights. A dummy needs only a config, and
  # `model` may name that file. Without a tokenizer it takes and gives token ids only.
  deepspeedFpBits @15 :UInt32;       # The width for the quantization "deepspeedfp".
  allowQualityLoss @16 :Bool;        # Load the model even if it fails its QualityCheck.
  loadIn8bit @17 :Bool;              # Aphrodite's name for the quantization "int8",
  loadIn4bit @18 :Bool;              # for "int4",
  loadInSmooth @19 :Bool;            # and for "w8a8".
  chatTemplate @20 :Text;            # Jinja source, which takes the place of the model's.
  tokenizerMode @21 :Text;
  # "auto", or "mistral" for tekken.json or tokenizer.model, and Mistral's own chat
  # format, where the model also has a tokenizer.json.
  nCpuMoe @22 :Int32;
  # The layers whose experts stay in RAM and run on the CPU. -1 takes the fewest with which the model fits.
}

struct HubAccess {
  token @0 :Text;    # For gated and private repositories. The default is the daemon's own.
  offline @1 :Bool;  # Use only what the cache holds.
}

interface ProgressSink {
  report @0 (progress :Progress) -> ();
  # One call is in flight at a time. Reports are dropped for a slow reader.
}

const stageDownloading :Text = "downloading";
const stageReadingWeights :Text = "reading weights";
const stageWarmingUp :Text = "warming up";
const stageCheckingQuality :Text = "checking quality";
const stageMakingRoom :Text = "making room";
const stageImporting :Text = "importing";

struct Progress {
  stage @0 :Text;     # A label, such as the constants above.
  done @1 :UInt64;
  total @2 :UInt64;   # 0 if it is not known.
  inBytes @3 :Bool;   # Whether the numbers count bytes or passes.
}

struct LoadResult {
  union {
    error @0 :Error;
    ok @1 :ModelInfo;
  }
}

struct ModelInfo {
  name @0 :Text;
  source @1 :Text;        # LoadRequest.model.
  architecture @2 :Text;
  vocabSize @3 :UInt32;   # Token ids are below this.
  plan @4 :Plan;
  kernels @5 :Text;       # The code that runs, such as "avx2, 8 threads". Empty for a dry run.
  notes @6 :List(Text);   # Sentences on what was chosen for the user, or is slower than it could be.
  quality @7 :QualityCheck;
  # Null for a dry run, and where llmd adds no loss to the checkpoint.
}

struct QualityCheck {
  # A built-in text, run with and without the losses that `quantization` and
  # `kvCacheDtype` add.

  divergence @0 :Float64;  # The mean KL divergence of the next token, in nats.
  bound @1 :Float64;       # Above this, a load needs `allowQualityLoss`.
  tokens @2 :UInt32;       # The length of the text.
  agreement @3 :Float64;   # The share of its positions where the best token is the same.
}

struct Plan {
  # The memory that a model holds, summed over its devices, and what that buys.

  devices @0 :List(PlanDevice);  # One for each rank, stage by stage.
  dtype @1 :Text;
  maxModelLen @2 :UInt32;
  maxNumSeqs @3 :UInt32;
  maxNumBatchedTokens @4 :UInt32;
  prefixCaching @5 :Bool;
  cacheTokens @6 :UInt64;
  weightBytes @7 :UInt64;
  bufferBytes @8 :UInt64;
  cacheBytes @9 :UInt64;
  reserveBytes @10 :UInt64;  # For the driver, graphs and libraries, or for the runtime.
  totalBytes @11 :UInt64;
  weightBytesPerToken @12 :UInt64;
  # The weights that decoding one token reads. An untied embedding table is not among them.
  kvCacheDtype @13 :Text;
  quantization @14 :Text;  # The weights' format, for people. Empty if they are not quantised.
  tensorParallelSize @15 :UInt32;    # The ranks that share each layer.
  stageLayers @16 :List(UInt32);     # The layers in each stage of a pipeline. Empty for one rank.
  cpuMoeLayers @17 :UInt32;          # The layers whose experts run on the CPU beside the cards.
  ramBytes @18 :UInt64;              # What those hold in RAM. It is not among the bytes above,
  ramWeightBytesPerToken @19 :UInt64;  # and nor is what decoding one token reads of it.
}

struct PlanDevice {
  device @0 :Text;       # "cpu", or "cuda:" and the card's number.
  name @1 :Text;
  totalBytes @2 :UInt64;
  freeBytes @3 :UInt64;  # Before the load.
  host @4 :UInt32;       # The --node-rank of its machine.
  weightBytes @5 :UInt64;   # What the rank holds of the weights,
  plannedBytes @6 :UInt64;  # and in all.
}

struct PullRequest {
  model @0 :Text;  # "org/name" or "org/name@revision".
  hub @1 :HubAccess;
}

struct PullResult {
  union {
    error @0 :Error;
    ok @1 :Pulled;
  }
}

struct Pulled {
  path @0 :Text;    # The model's folder in the daemon's cache.
  commit @1 :Text;
  note @2 :Text;    # Empty, or a remark, such as why the cached copy stands in for the hub's.
}

struct UnloadResult {
  union {
    error @0 :Error;
    ok @1 :Void;
  }
}

struct ReloadResult {
  union {
    error @0 :Error;  # Its message has the file and the line.
    ok @1 :Reloaded;
  }
}

struct Reloaded {
  path @0 :Text;           # The config file.
  changes @1 :List(Text);  # A sentence for each.
}

# Models on disk ---------------------------------------------------------------

struct ListResult {
  union {
    error @0 :Error;
    ok @1 :Stored;
  }
}

struct Stored {
  models @0 :List(StoredModel);  # By name.
}

struct StoredModel {
  # A repository in the hub cache, with all its revisions, or an import.

  name @0 :Text;               # The hub name, or the imported folder's name.
  path @1 :Text;               # The folder that `remove` deletes.
  source @2 :Text;             # What to give as LoadRequest.model.
  origin @3 :Text;             # Where an import came from. Empty for a hub model.
  bytes @4 :UInt64;
  modifiedUnixSeconds @5 :Float64;
  usedBy @6 :List(Text);       # The models in Status that need it.
}

struct RemoveResult {
  union {
    error @0 :Error;
    ok @1 :StoredModel;  # As it was.
  }
}

const maxImportFiles :UInt32 = 1024;

struct ImportRequest {
  # The client opens the files, and sends their descriptors (SCM_RIGHTS) on this
  # connection, with or before this call and in the order of `files`. The call takes
  # every descriptor that has arrived, so a connection runs one import at a time.

  origin @0 :Text;        # The absolute path of the model's folder, as the client sees it.
  files @1 :List(Text);   # Paths within that folder: "config.json".
}

struct ImportResult {
  union {
    error @0 :Error;
    ok @1 :Imported;
  }
}

struct Imported {
  path @0 :Text;           # The copy of the folder: give it as LoadRequest.model.
  bytes @1 :UInt64;
  copiedBytes @2 :UInt64;  # 0 if the copy was up to date.
}

# Status -----------------------------------------------------------------------

struct StatusResult {
  union {
    error @0 :Error;
    ok @1 :Status;
  }
}

struct Status {
  version @0 :Text;
  pid @1 :UInt32;
  uptimeSeconds @2 :Float64;
  models @3 :List(ModelStatus);  # By name.
  gpus @4 :List(Gpu);
  notes @5 :List(Text);          # Such as why no card is listed.
  problems @6 :List(Text);       # A sentence on each thing that is wrong now. A healthy daemon has none.
  mayManage @7 :Bool;            # Whether the caller may load and unload.
  configPath @8 :Text;           # The file that `reload` reads. It need not exist.
  httpAddress @9 :Text;          # Where the HTTP APIs listen, as "IP:PORT". Empty while they are off.
}

const stateLoading :Text = "loading";
const stateReady :Text = "ready";
const stateUnloading :Text = "unloading";
const stateFailed :Text = "failed";
const stateRecovering :Text = "recovering";  # Its worker is being replaced. Requests pause.
const stateStandby :Text = "standby";        # It holds no memory, and loads on first use.
const stateWaiting :Text = "waiting";        # It loads when a GPU or a host can be used again.

struct ModelStatus {
  info @0 :ModelInfo;          # Until a model has loaded, only its name and source are certain to be set.
  state @1 :Text;              # One of the constants above; more may come.
  failure @2 :Text;            # Why the state is "failed" or "waiting".
  restarts @3 :UInt32;         # How often its workers were replaced.
  running @4 :UInt32;          # Requests in the batch.
  waiting @5 :UInt32;          # Requests in the queue.
  workers @6 :List(Worker);
  cacheTokensUsed @7 :UInt64;  # The part of Plan.cacheTokens that requests hold.
  usage @8 :Usage;
  # Summed over its requests since the load. The cache's hit rate is cachedTokens over promptTokens.
  lastFault @9 :Fault;         # Null if no worker has failed.
  tokensPerSecond @10 :Float64;        # Output, over the last few seconds.
  promptTokensPerSecond @11 :Float64;  # The same for prompts.
  preemptions @12 :UInt64;     # How often a request gave up its pages to another.
  memoryBytes @13 :UInt64;     # What it holds now, with any model that it is replacing.
  pinned @14 :Bool;
  keepAliveSeconds @15 :OptionalFloat;  # Unset if no idle time puts it on standby.
  idleSeconds @16 :Float64;    # 0 while it has requests.
  incoming @17 :Text;          # The source of a model that is loading to replace this one.
  aliases @18 :List(Text);     # Further names that requests may use.
  gpuBusySeconds @19 :Float64; # The time in steps since the load, by the (first) card's own clock. 0 on the CPU.
  gpuStalledSeconds @20 :Float64;  # The time between steps while there were requests to run.
}

struct Fault {
  unixSeconds @0 :Float64;
  cause @1 :Text;              # With the worker's last words.
  recoverySeconds @2 :Float64; # From noticing it until a new worker was ready. 0 until then.
}

struct Worker {
  pid @0 :UInt32;
  device @1 :Text;  # As in PlanDevice.
  rank @2 :UInt32;
  host @3 :UInt32;  # As in PlanDevice. The pid is that machine's.
}

struct Gpu {
  index @0 :UInt32;
  name @1 :Text;
  uuid @2 :Text;
  computeCapability @3 :Text;  # "8.9".
  totalBytes @4 :UInt64;
  freeBytes @5 :UInt64;
  modelBytes @6 :UInt64;       # The part of the used memory that llmd's models have planned.
  driver @7 :Text;             # "580.65.06".
  problem @8 :Text;            # Why no model can run on it, or empty.

  # These are unset where the card does not report them.
  utilization @9 :OptionalFloat;  # The share of time in which a kernel ran, from 0 to 1.
  temperatureCelsius @10 :OptionalFloat;
  powerWatts @11 :OptionalFloat;
  powerLimitWatts @12 :OptionalFloat;
  eccErrors @13 :OptionalInt;     # Uncorrected ones, since the driver loaded.

  xids @14 :List(Xid);         # The latest 16 since the daemon started, oldest first.
}

struct Xid {
  # An error that NVIDIA's driver reported. Any program on the card may have caused it.

  code @0 :UInt32;
  unixSeconds @1 :Float64;
  meaning @2 :Text;
}

struct DiagnoseResult {
  union {
    error @0 :Error;
    ok @1 :Diagnosis;
  }
}

struct Diagnosis {
  findings @0 :List(Finding);
}

struct Finding {
  subject @0 :Text;  # "driver", "cuda:0", "cpu", "state folder", and so on.
  severity @1 :Severity;
  message @2 :Text;
  fix @3 :Text;      # What to do, unless all is well or the message says.
}

enum Severity {
  ok @0;
  warning @1;  # Models run, but not as well as they could.
  problem @2;
}

# Prompts ----------------------------------------------------------------------

struct Input {
  union {
    text @0 :Text;              # No template; the tokenizer adds its special tokens, such as BOS.
    tokenIds @1 :List(Int32);   # Used as they are.
    chat @2 :Chat;              # Rendered by the model's template.
  }
}

struct Chat {
  messages @0 :List(Message);
  templateKwargs @1 :Text;
  # A JSON object of variables for the template: {"enable_thinking": false}.
  omitGenerationPrompt @2 :Bool;
  # Do not open the assistant's turn after the last message.
  continueFinalMessage @3 :Bool;
  # Go on with the last message, which is the assistant's.

  tools @4 :List(Tool);
  toolChoice @5 :ToolChoice;
  singleToolCall @6 :Bool;  # End the answer with its first call.

  splitReasoning @7 :Bool;
  # Put thinking in Output.reasoning, and not in Output.text. Tools and a constraint imply it.
  reasoningEffort @8 :Text;
  # For the template: "minimal", "low", "medium", "high", "xhigh" or "max". "none" turns thinking off.
}

struct Tool {
  name @0 :Text;
  description @1 :Text;
  parameters @2 :Text;  # The JSON Schema of the arguments' object. Empty if there are none.
  strict @3 :Bool;      # Hold the arguments to the schema even where no call is forced.
}

struct ToolChoice {
  union {
    auto @0 :Void;      # The model decides.
    none @1 :Void;      # It sees the tools, and calls none.
    required @2 :Void;  # One call or more.
    named @3 :Text;     # One call, of this tool.
  }
}

struct ToolCall {
  id @0 :Text;
  name @1 :Text;
  arguments @2 :Text;  # A JSON object, unless the model wrote it badly or was cut off.
}

struct Message {
  role @0 :Text;  # "system", "user", "assistant", "tool", or another that the template knows.
  content @1 :List(Part);
  name @2 :Text;                 # Tells apart speakers of one role.
  reasoning @3 :Text;            # An assistant's thinking.
  toolCalls @4 :List(ToolCall);  # An assistant's calls.
  toolCallId @5 :Text;           # The call that a message of the role "tool" answers.
}

struct Part {
  union {
    text @0 :Text;
    reserved @1 :Void;  # A union needs two members. This one is refused.
  }
}

struct TokenizeRequest {
  model @0 :Text;  # As in GenerateRequest.
  input @1 :Input;
  omitSpecialTokens @2 :Bool;  # For Input.text: add no BOS or the like.
}

struct TokenizeResult {
  union {
    error @0 :Error;
    ok @1 :Tokenized;
  }
}

struct Tokenized {
  tokenIds @0 :List(Int32);  # What generate would run. They may exceed the context.
  maxModelLen @1 :UInt32;
}

struct DetokenizeRequest {
  model @0 :Text;  # As in GenerateRequest.
  tokenIds @1 :List(Int32);
  skipSpecialTokens @2 :Bool;
}

struct DetokenizeResult {
  union {
    error @0 :Error;
    ok @1 :Detokenized;
  }
}

struct Detokenized {
  text @0 :Text;
}

# Generating -------------------------------------------------------------------

struct GenerateRequest {
  model @0 :Text;  # May be empty while just one model is loaded.
  input @1 :Input;
  sampling @2 :Sampling;

  maxTokens @3 :OptionalInt;
  # At least 1. A ceiling: the answer also ends where the context does. The default
  # is max_new_tokens from generation_config.json, if the model has one.
  stop @4 :List(Text);
  # The answer ends before the first of these to appear.
  stopTokenIds @5 :List(Int32);
  # The answer ends at any of these, as it does at the model's end tokens.
  ignoreEos @6 :Bool;
  # Go on past the model's end tokens. `stop` and `stopTokenIds` still apply.

  logprobs @7 :OptionalInt;
  # Score each output token, with this many of the best alternatives (0 to 20).
  promptLogprobs @8 :OptionalInt;
  # The same for each prompt token after the first.
  priority @9 :Priority;

  n @10 :OptionalInt;
  # The number of answers, from 1 to 128. Each counts as a request against the caller's limit.
  constraint @11 :Constraint;
  includeStop @12 :Bool;        # Show the stop string that ends the text.
  keepSpecialTokens @13 :Bool;  # Show special tokens in the text.
}

struct Constraint {
  # What the text must be. Thinking stays free, and so does the choice to call a tool instead.
  union {
    none @0 :Void;
    jsonSchema @1 :Text;     # JSON that is valid under this schema.
    regex @2 :Text;          # A text that this matches as a whole.
    choices @3 :List(Text);  # One of these, of which there may be 65,536.
  }
}

enum Priority {
  interactive @0;
  batch @1;  # Takes only the room that interactive requests leave, and gives it back to them.
}

struct Sampling {
  # An unset option takes the model's own default, from generation_config.json,
  # and otherwise changes nothing. They apply in this order: bias, repetition
  # penalty, frequency and presence penalties, temperature, top-k, top-p, min-p.
  # docs/sampling.md places the others among them, and gives their ranges and defaults.

  temperature @0 :OptionalFloat;        # In [0, 10000]; 0 takes the best token.
  topK @1 :OptionalInt;                 # 0 and -1 keep all.
  topP @2 :OptionalFloat;               # In (0, 1]; 1 keeps all.
  minP @3 :OptionalFloat;               # In [0, 1], relative to the best token; 0 keeps all.
  repetitionPenalty @4 :OptionalFloat;  # In [0.0001, 10000], on tokens of the prompt and the output; 1 is none.
  frequencyPenalty @5 :OptionalFloat;   # In [-2, 2], subtracted for each time that a token is in the output.
  presencePenalty @6 :OptionalFloat;    # In [-2, 2], subtracted once from tokens that are in the output.
  logitBias @7 :List(LogitBias);        # At most 1,024, and no token twice.
  seed @8 :OptionalInt;
  # If unset, the daemon picks one below 2^53, so that it survives JSON.

  typicalP @9 :OptionalFloat;          # Keeps this share, starting with the tokens of typical surprise.
  topA @10 :OptionalFloat;             # Keeps probabilities of at least this times the square of the best.
  topNSigma @11 :OptionalFloat;        # Keeps logits within this many standard deviations of the best.
  xtcProbability @12 :OptionalFloat;   # With this chance, drops all but the least likely
  xtcThreshold @13 :OptionalFloat;     # of the tokens that have at least this probability.
  dynatempMin @14 :OptionalFloat;      # The temperature rises with the entropy from this
  dynatempMax @15 :OptionalFloat;      # to this,
  dynatempExponent @16 :OptionalFloat; # on a curve of this power.
  dryMultiplier @17 :OptionalFloat;    # The penalty on a token that would extend a repeat,
  dryBase @18 :OptionalFloat;          # which grows by this factor with each token
  dryAllowedLength @19 :OptionalInt;   # past this length.
  dryRange @20 :OptionalInt;           # How many tokens back DRY looks.
  drySequenceBreakers @21 :List(Text); # No repeat crosses these. Null is the default, and an empty list is none.
  minTokens @22 :OptionalInt;          # No end token or stop token comes before this many.
  bannedStrings @23 :List(Text);       # Texts that the answer never holds.
}

struct LogitBias {
  tokenId @0 :Int32;
  bias @1 :Float32;  # In [-10000, 10000].
}

interface ChunkSink {
  write @0 (chunks :List(Chunk)) -> ();
  # A request has one write in flight, and the next carries what queued up
  # meanwhile. Returning late is back-pressure: the request is paused once its
  # queue is full, and no other request is slowed. An exception cancels it.
}

struct Chunk {
  union {
    output @0 :Output;
    promptLogprobs @1 :List(TokenLogprobs);
    # The next of the prompt's tokens, starting at its second. All precede the output.
  }
}

struct Output {
  choice @0 :UInt32;
  # Which of the request's answers this continues. The first is 0.
  text @1 :Text;
  # Whole UTF-8 characters. It can lag the tokens, as the start of a character or
  # of a stop string is held back. It has no special token and no stop string.
  tokenIds @2 :List(Int32);
  # Every token drawn, also the one that ended the answer.
  logprobs @3 :List(TokenLogprobs);
  # One for each of tokenIds, if they were asked for.
  finishReason @4 :FinishReason;
  # Set in the last Output of a choice, which may hold nothing else.
  reasoning @5 :Text;
  toolCalls @6 :List(ToolCallDelta);
  # The model wrote an Output's reasoning, text and calls in that order.
  stop @7 :Text;
  # The stop string that ended the answer, if one did.
}

struct ToolCallDelta {
  # The next part of a call. A call is whole before the next begins.

  index @0 :UInt32;  # Counts the answer's calls from 0.
  id @1 :Text;       # Set in a call's first part alone, as is the name.
  name @2 :Text;
  arguments @3 :Text;
}

enum FinishReason {
  none @0;
  stop @1;    # An end token, a stop token or a stop string.
  length @2;  # maxTokens, or the end of the context.
  toolCalls @3;  # As stop, in an answer that calls tools.
}

struct TokenLogprobs {
  token @0 :ScoredToken;
  top @1 :List(ScoredToken);  # Best first.
}

struct ScoredToken {
  id @0 :Int32;
  logprob @1 :Float32;  # The model's own, before bias, penalties and temperature. Always finite.
  bytes @2 :Data;       # The token's text, which may be part of a character.
}

struct GenerateResult {
  union {
    error @0 :Error;  # It may follow chunks.
    ok @1 :Summary;
  }
}

struct Summary {
  model @0 :Text;
  promptTokenIds @1 :List(Int32);
  usage @2 :Usage;
  seed @3 :Int64;  # The seed that was used: send it again for the same draws.
  timings @4 :Timings;
  reasoningTokens @5 :UInt64;  # The part of completionTokens, which counts all choices, that was reasoning.
}

struct Usage {
  promptTokens @0 :UInt64;
  cachedTokens @1 :UInt64;  # The part of promptTokens that came from the prefix cache.
  completionTokens @2 :UInt64;
}

struct Timings {
  # Measured in the daemon, from the request's arrival.
  firstTokenSeconds @0 :Float64;
  totalSeconds @1 :Float64;
}
