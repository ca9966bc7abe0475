//! A sample's work, captured once for each shape and replayed as a CUDA graph.
//!
//! A graph holds one sample, so the cache does not depend on how batches are made up. To fill the
//! GPU, samples run side by side on *lanes*: streams that each have their own copy of the graph.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{CudaGraph, CudaStream, result, sys};
use candle_core::{DType, Result, Tensor, bail};

use super::{CONTEXT, Gpu, lock};
use crate::samples::Body;
use crate::{Call, MOST_LANES, Work};

const MOST_SHAPES: usize = 16;

type Form = (Vec<usize>, DType);

fn form(x: &Tensor) -> Form {
    (x.dims().to_vec(), x.dtype())
}

#[derive(PartialEq)]
struct Key {
    name: &'static str,
    settings: Vec<usize>,
    inputs: Vec<Form>,
}

struct Entry {
    key: Key,
    output: Form,
    lanes: [Option<Arc<Graph>>; MOST_LANES],
}

/// Least recently used first.
#[derive(Default)]
pub(super) struct Cache(VecDeque<Entry>);

impl Cache {
    fn take(&mut self, key: &Key) -> Option<Entry> {
        self.0.remove(self.0.iter().position(|entry| entry.key == *key)?)
    }

    fn put(&mut self, entry: Entry) {
        if self.0.len() == MOST_SHAPES {
            self.0.pop_front();
        }
        self.0.push_back(entry);
    }
}

/// A graph, with the tensors whose addresses it was captured with.
struct Graph {
    graph: CudaGraph,
    inputs: Vec<Tensor>,
    output: Tensor,
}

// SAFETY: the driver's graph calls may come from any thread, one at a time, which the GPU's turn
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

fn alone(call: &Call, body: Body) -> Result<Tensor> {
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
            return calls.iter().map(|call| alone(call, body)).collect();
        }
        let (mut outputs, mut replays) = (Vec::new(), Vec::new());
        for call in calls {
            let inputs = call.tensors.iter().map(form).collect();
            let key = Key { name: work.name, settings: call.settings.clone(), inputs };
            let known = lock(&self.graphs).take(&key);
            let Some(mut entry) = known else {
                // A first run loads kernels and plans products, which a capture may not do.
                let output = alone(call, body)?;
                lock(&self.graphs).put(Entry { key, output: form(&output), lanes: <_>::default() });
                outputs.push(output);
                continue;
            };
            let lane = replays.len() % work.lanes.clamp(1, MOST_LANES);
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
        let (call, output) = (Call { tensors, settings: like.settings.clone() }, blank(output)?);
        let _context = lock(&CONTEXT);
        let capture = Capture::begin(self, lane)?;
        // All that the body allocates, its result included, is freed within the graph.
        alone(&call, body).and_then(|result| self.copy(&result, &output, &self.stream))?;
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
        if form(from) != form(to) {
            bail!("a graph that was captured for {:?} met {:?}", form(to), form(from));
        }
        let bytes = from.elem_count() * from.dtype().size_in_bytes();
        let (from, to) = (self.dense(from, from.dtype())?, self.address(to)?);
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
        gpu.checked("begin a graph", gpu.stream.begin_capture(mode))?;
        *lock(&gpu.capturing) = Some(lane);
        Ok(Self(gpu))
    }

    fn end(&self) -> Result<CudaGraph> {
        let gpu = self.0;
        *lock(&gpu.capturing) = None;
        // cudarc holds back an error from a destructor, and would report it instead of ending.
        let held_back = gpu.stream.context().check_err();
        let ended = gpu.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        match gpu.checked("build a graph", held_back.and(ended))? {
            Some(graph) => Ok(graph),
            None => bail!("a capture gave no graph"),
        }
    }
}

impl Drop for Capture<'_> {
    fn drop(&mut self) {
        let is_open = lock(&self.0.capturing).is_some();
        if is_open {
            self.end().ok();
        }
    }
}
