# The private protocol between the daemon and a worker. Both come from one build,
# so it may change freely. The structs of package wire say what each field means.
@0xedd427f3438e466f;

using Go = import "/go.capnp";
$Go.package("frame");
$Go.import("github.com/llmd/llmd/schema/wire/internal/frame");

struct Frame {
  union {
    # From the daemon.
    load @0 :Load;
    batch @1 :List(Command);
    probe @6 :List(Int32);

    # From the worker.
    progress @2 :Progress;
    ready @3 :Ready;
    failed @4 :Failed;
    report @5 :Report;
  }
}

struct Load {
  path @0 :Text;
  dummy @1 :Bool;
  plan @2 :Data;
  replacement @3 :Bool;
  rank @4 :UInt16;
  links @5 :UInt16;  # How many of the files that come with it are links.
}

struct Command {
  id @0 :UInt64;
  verb @1 :UInt8;
  request @2 :Request;
}

struct Request {
  prompt @0 :List(Int32);
  output @1 :List(Int32);
  maxTokens @2 :Int64;
  stopTokens @3 :List(Int32);
  logprobs @4 :Bool;
  promptLogprobs @5 :Bool;
  top @6 :Int64;
  promptTop @7 :Int64;
  promptScored @8 :Int64;
  salt @9 :Data;
  spareHash @10 :Data;
  background @21 :Bool;
  shaping @22 :List(Float32);
  guidance @23 :Guidance;
  vocabulary @24 :Vocabulary;
  sampling :group {
    temperature @11 :Float32;
    topK @12 :Int64;
    topP @13 :Float32;
    minP @14 :Float32;
    repetitionPenalty @15 :Float32;
    frequencyPenalty @16 :Float32;
    presencePenalty @17 :Float32;
    bias @18 :List(TokenValue);
    seed @19 :UInt64;
    choice @20 :UInt32;
  }
}

struct Guidance {
  grammar @0 :Data;
  dropsSpace @1 :Bool;
  banned @2 :List(Data);
  earlyStops @3 :List(Data);
  minTokens @4 :Int64;
  dryMultiplier @5 :Float32;
  dryBase @6 :Float32;
  dryAllowedLength @7 :Int64;
  dryRange @8 :Int64;
  dryBreakers @9 :List(Data);
}

struct Vocabulary {
  bytes @0 :Data;
  ends @1 :List(UInt32);
  special @2 :List(Int32);
}

struct TokenValue {
  token @0 :Int32;
  value @1 :Float32;
}

struct Progress {
  stage @0 :Text;
  done @1 :Int64;
  total @2 :Int64;
}

struct Ready {
  kernels @0 :Text;
  notes @1 :List(Text);
  quality @2 :Data;
}

struct Failed {
  cause @0 :Text;
  tooLossy @1 :Bool;
  bereft @2 :Bool;
}

struct Report {
  outputs @0 :List(Output);
  counters :group {
    running @1 :Int64;
    waiting @2 :Int64;
    pagesUsed @3 :Int64;
    pagesTotal @4 :Int64;
    steps @5 :Int64;
    preemptions @6 :Int64;
    promptTokens @7 :Int64;
    cachedTokens @8 :Int64;
    outputTokens @9 :Int64;
    busyNanoseconds @10 :Int64;
    stalledNanoseconds @11 :Int64;
  }
}

struct Output {
  id @0 :UInt64;
  tokens @1 :List(Int32);
  logprobs @2 :List(Logprob);
  promptLogprobs @3 :List(Logprob);
  cachedTokens @4 :Int32;
  finish @5 :UInt8;
  error @6 :Text;
}

struct Logprob {
  token @0 :Int32;
  logprob @1 :Float32;
  top @2 :List(TokenValue);
}
