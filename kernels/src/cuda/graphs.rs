//! A sample's work, captured once for each shape and replayed as a CUDA graph.
//!
//! A graph holds one sample, so the cache does not depend on how batches are made up. To fill the
//! GPU, samples run side by side on *lanes*: streams that each have their own copy of the graph.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::{DType, Result, bail};
use cudarc::driver::{CudaGraph, CudaStream, result, sys};

use super::{CONTEXT, Gpu, lock};
use crate::samples::Body;
use crate::{Call, MAX_LANES, Tensor, Work};

/// Room for every bucket of prompt lengths at several image sizes, or with several adapters.
const MAX_SHAPES: usize = 128;

/// The copies of inputs and outputs that cached graphs hold may take this share of the GPU.
const MEMORY_SHARE: u64 = 16;

type Signature = (Vec<usize>, DType);

fn signature(x: &Tensor) -> Signature {
    (x.dims().to_vec(), x.dtype())
}

#[derive(PartialEq)]
struct Key {
    name: &'static str,
    settings: Vec<usize>,
    inputs: Vec<Signature>,
}

struct Entry {
    key: Key,
    output: Signature,
    lanes: [Option<Arc<Graph>>; MAX_LANES],
}

/// Least recently used first.
pub(super) struct Cache {
    entries: VecDeque<Entry>,
    max_bytes: usize,
}

impl Entry {
    fn bytes(&self) -> usize {
        let graphs = self.lanes.iter().flatten();
        graphs
            .flat_map(|graph| graph.inputs.iter().chain([&graph.output]))
            .map(Tensor::byte_count)
            .sum()
    }
}

impl Cache {
    pub fn new(gpu_bytes: u64) -> Self {
        Self { entries: VecDeque::new(), max_bytes: (gpu_bytes / MEMORY_SHARE) as usize }
    }

    pub fn clear(&mut self) {
        self.entries.clear();
    }

    fn take(&mut self, key: &Key) -> Option<Entry> {
        self.entries.remove(self.entries.iter().rposition(|entry| entry.key == *key)?)
    }

    /// The newest entry stays whatever its size, since its request's estimate has room for it.
    fn put(&mut self, entry: Entry) {
        let mut bytes = entry.bytes() + self.entries.iter().map(Entry::bytes).sum::<usize>();
        while (self.entries.len() >= MAX_SHAPES || bytes > self.max_bytes)
            && let Some(oldest) = self.entries.pop_front()
        {
            bytes -= oldest.bytes();
        }
        self.entries.push_back(entry);
    }
}

/// A graph, with the tensors whose addresses it was captured with.
struct Graph {
    graph: CudaGraph,
    inputs: Vec<Tensor>,
    output: Tensor,
}

// SAFETY: the driver's graph calls may come from any thread, one at a time, which the GPU's lock
// ensures.
unsafe impl Send for Graph {}
// SAFETY: as above.
unsafe impl Sync for Graph {}

struct Replay<'a> {
    lane: usize,
    graph: Arc<Graph>,
    call: &'a Call,
    output: Tensor,
}

fn run_one(call: &Call, body: Body) -> Result<Tensor> {
    match <[Tensor; 1]>::try_from(body(std::slice::from_ref(call))?) {
        Ok([output]) => Ok(output),
        Err(outputs) => bail!("one call had {} results", outputs.len()),
    }
}

impl Gpu {
    pub(crate) fn each_sample(
        &self,
        work: Work,
        calls: &[Call],
        body: Body,
    ) -> Result<Vec<Tensor>> {
        if !work.graphs {
            return calls.iter().map(|call| run_one(call, body)).collect();
        }
        let (mut outputs, mut replays) = (Vec::new(), Vec::new());
        for call in calls {
            let inputs = call.tensors.iter().map(signature).collect();
            let key = Key { name: work.name, settings: call.settings.clone(), inputs };
            let known = lock(&self.graphs).take(&key);
            let Some(mut entry) = known else {
                // A first run loads kernels and plans GEMMs, which a capture may not do.
                let output = run_one(call, body)?;
                let entry = Entry { key, output: signature(&output), lanes: <_>::default() };
                lock(&self.graphs).put(entry);
                outputs.push(output);
                continue;
            };
            let lane = replays.len() % work.lanes.clamp(1, MAX_LANES);
            let output = self.empty(&entry.output.0, entry.output.1)?;
            let graph = match entry.lanes[lane].take() {
                Some(graph) => graph,
                None => Arc::new(self.capture(lane, call, &output, body)?),
            };
            entry.lanes[lane] = Some(graph.clone());
            lock(&self.graphs).put(entry);
            outputs.push(output.clone());
            replays.push(Replay { lane, graph, call, output });
        }
        self.run_on_lanes(&replays)?;
        Ok(outputs)
    }

    fn capture(&self, lane: usize, like: &Call, output: &Tensor, body: Body) -> Result<Graph> {
        let blank = |x: &Tensor| self.empty(x.dims(), x.dtype());
        let tensors = like.tensors.iter().map(blank).collect::<Result<_>>()?;
        let call = Call { tensors, settings: like.settings.clone() };
        let output = blank(output)?;
        let _context = lock(&CONTEXT);
        let capture = Capture::begin(self, lane)?;
        // All that the body allocates, its result included, is freed within the graph.
        run_one(&call, body).and_then(|result| self.copy(&result, &output, &self.stream))?;
        Ok(Graph { graph: capture.end()?, inputs: call.tensors, output })
    }

    fn run_on_lanes(&self, replays: &[Replay]) -> Result<()> {
        let lanes = &self.lanes[..replays.iter().map(|replay| replay.lane + 1).max().unwrap_or(0)];
        let ready = self.mark(&self.stream)?;
        self.checked("start a lane", lanes.iter().try_for_each(|lane| lane.wait(&ready)))?;
        let queued = replays.iter().try_for_each(|replay| self.replay(replay));
        // Also after a failure: what the lanes read is about to be freed on the main stream.
        self.checked("join a lane", lanes.iter().try_for_each(|lane| self.stream.join(lane)))?;
        queued
    }

    fn replay(&self, Replay { lane, graph, call, output }: &Replay) -> Result<()> {
        let stream = &self.lanes[*lane];
        for (from, to) in call.tensors.iter().zip(&graph.inputs) {
            self.copy(from, to, stream)?;
        }
        // SAFETY: the graph reads its own tensors and the weights, which its name stands for.
        let launch =
            || unsafe { result::graph::launch(graph.graph.cu_graph_exec(), stream.cu_stream()) };
        // A graph takes its memory when it is launched.
        let launched = match launch() {
            Err(error) if error.0 == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY => {
                self.release_spare_memory()?;
                launch()
            }
            launched => launched,
        };
        self.checked("launch a graph", launched)?;
        self.copy(&graph.output, output, stream)
    }

    fn copy(&self, from: &Tensor, to: &Tensor, stream: &CudaStream) -> Result<()> {
        if signature(from) != signature(to) {
            bail!("a graph that was captured for {:?} met {:?}", signature(to), signature(from));
        }
        let bytes = from.byte_count();
        let from = self.dense(from, from.dtype())?;
        let to = self.address(to)?;
        self.bind()?;
        // SAFETY: both are contiguous, with that many bytes.
        let copied = unsafe { result::memcpy_dtod_async(to, from, bytes, stream.cu_stream()) };
        self.checked("copy a tensor", copied)
    }
}

/// Ends the capture however its body ends, so that the stream stays usable.
struct Capture<'a>(&'a Gpu);

impl<'a> Capture<'a> {
    fn begin(gpu: &'a Gpu, lane: usize) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        gpu.stream.enter_capture(lane);
        let begun = gpu.stream.begin_capture(mode).inspect_err(|_| gpu.stream.leave_capture());
        gpu.checked("begin a graph", begun)?;
        Ok(Self(gpu))
    }

    fn end(&self) -> Result<CudaGraph> {
        let gpu = self.0;
        // cudarc holds back an error from a destructor, and would report it instead of ending.
        let held_back = gpu.stream.context().check_err();
        let ended = gpu.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        gpu.stream.leave_capture();
        match gpu.checked("build a graph", held_back.and(ended))? {
            Some(graph) => Ok(graph),
            None => bail!("a capture gave no graph"),
        }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        if self.0.stream.capturing().is_some() {
            self.end().ok();
        }
    }
}
