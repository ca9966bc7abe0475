//! A sample's work, captured once for each shape and replayed as a CUDA graph.
//!
//! A graph holds one sample, so the cache does not depend on how batches are made up. To fill the
//! GPU, samples run side by side on streams that each have their own copy of the graph.

use std::collections::VecDeque;
use std::sync::Arc;

use candle_core::{DType, Result, bail};
use cudarc::driver::{CudaGraph, CudaStream, result, sys};

use super::{CONTEXT, Gpu, lock};
use crate::samples::Forward;
use crate::{MAX_STREAMS, SampleInput, Tensor};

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
    work: Vec<u8>,
    inputs: Vec<Signature>,
}

struct Entry {
    key: Key,
    output: Signature,
    graphs: [Option<Arc<Graph>>; MAX_STREAMS],
}

/// Least recently used first.
pub(super) struct Cache {
    entries: VecDeque<Entry>,
    max_bytes: usize,
}

impl Entry {
    fn bytes(&self) -> usize {
        let graphs = self.graphs.iter().flatten();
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
    stream: usize,
    graph: Arc<Graph>,
    inputs: &'a [Tensor],
    output: Tensor,
}

impl Gpu {
    pub(crate) fn run_graphs(
        &self,
        streams: usize,
        samples: &[SampleInput],
        forward: Forward,
    ) -> Result<Vec<Tensor>> {
        let (mut outputs, mut replays) = (Vec::new(), Vec::new());
        for (index, SampleInput { tensors, key }) in samples.iter().enumerate() {
            let forward = |tensors: &[Tensor]| forward(index, tensors);
            let key = Key { work: key.clone(), inputs: tensors.iter().map(signature).collect() };
            let known = lock(&self.graphs).take(&key);
            let Some(mut entry) = known else {
                // A first run loads kernels and plans GEMMs, which a capture may not do.
                let output = forward(tensors)?;
                let entry = Entry { key, output: signature(&output), graphs: <_>::default() };
                lock(&self.graphs).put(entry);
                outputs.push(output);
                continue;
            };
            let stream = replays.len() % streams.clamp(1, MAX_STREAMS);
            let output = self.empty(&entry.output.0, entry.output.1)?;
            let graph = match entry.graphs[stream].take() {
                Some(graph) => graph,
                None => Arc::new(self.capture(stream, tensors, &output, forward)?),
            };
            entry.graphs[stream] = Some(graph.clone());
            lock(&self.graphs).put(entry);
            outputs.push(output.clone());
            replays.push(Replay { stream, graph, inputs: tensors, output });
        }
        self.replay_all(&replays)?;
        Ok(outputs)
    }

    fn capture(
        &self,
        stream: usize,
        inputs: &[Tensor],
        output: &Tensor,
        forward: impl Fn(&[Tensor]) -> Result<Tensor>,
    ) -> Result<Graph> {
        let blank = |x: &Tensor| self.empty(x.dims(), x.dtype());
        let inputs = inputs.iter().map(blank).collect::<Result<Vec<_>>>()?;
        let output = blank(output)?;
        let _context = lock(&CONTEXT);
        let capture = Capture::begin(self, stream)?;
        // All that `forward` allocates, its result included, is freed within the graph.
        forward(&inputs).and_then(|result| self.copy(&result, &output, &self.stream))?;
        Ok(Graph { graph: capture.end()?, inputs, output })
    }

    fn replay_all(&self, replays: &[Replay]) -> Result<()> {
        let count = replays.iter().map(|replay| replay.stream + 1).max().unwrap_or(0);
        let streams = || self.graph_streams[..count].iter();
        let ready = self.mark(&self.stream)?;
        self.checked("start a stream", streams().try_for_each(|stream| stream.wait(&ready)))?;
        let queued = replays.iter().try_for_each(|replay| self.replay(replay));
        // Also after a failure: what those streams read is about to be freed on the main stream.
        self.checked("join a stream", streams().try_for_each(|stream| self.stream.join(stream)))?;
        queued
    }

    fn replay(&self, Replay { stream, graph, inputs, output }: &Replay) -> Result<()> {
        let stream = &self.graph_streams[*stream];
        for (from, to) in inputs.iter().zip(&graph.inputs) {
            self.copy(from, to, stream)?;
        }
        // SAFETY: the graph reads its own tensors and the weights, which its key stands for.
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
    fn begin(gpu: &'a Gpu, stream: usize) -> Result<Self> {
        let mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
        gpu.stream.enter_capture(stream);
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
