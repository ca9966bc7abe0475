//! Attention under tensor and sequence parallelism, where each rank takes some of the heads.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::{Attention, PageShape, Span, Stream, Tensor};

use super::ForwardContext;
use crate::parallel::{Axis, Group, GroupRank, Topology};

/// One rank's heads of `x`, which is `[tokens, num_heads · head_dim]`.
pub(super) fn shard_heads(x: &Tensor, num_heads: usize, rank: GroupRank) -> Result<Tensor> {
    let head_dim = x.dim(1)? / num_heads;
    let heads = rank.heads(num_heads);
    x.narrow(1, heads.start * head_dim, heads.len() * head_dim)
}

fn shard_op<'a>(op: Attention<'a>, rank: GroupRank) -> Attention<'a> {
    let [heads, kv_heads] = [op.heads, op.kv_heads].map(|count| rank.heads(count).len());
    Attention { heads, kv_heads, ..op }
}

fn rows(x: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    x.narrow(0, rows.start, rows.len())
}

/// One rank's part of the KV cache: its pipeline stage's layers, and its heads of those layers.
pub fn shard_kv_cache(full: PageShape, topology: Topology, rank: usize) -> PageShape {
    let [stage, tp] = [Axis::Pipeline, Axis::Tensor].map(|axis| topology.group_rank(axis, rank));
    let [heads, kv_heads] = [full.heads, full.kv_heads].map(|count| tp.heads(count).len());
    PageShape { layers: stage.shard(full.layers).len(), heads, kv_heads, ..full }
}

impl ForwardContext<'_> {
    /// Returns an output for each stream that has queries: its samples' rows, one after another.
    pub fn attention(self, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
        let shard = |stream: &Stream| {
            let query = stream.query.map(|query| self.local_heads(query, op.heads));
            let [key, value] = [stream.key, stream.value].map(|x| self.local_heads(x, op.kv_heads));
            Ok((query.transpose()?, key?, value?))
        };
        let shards = streams.iter().map(shard).collect::<Result<Vec<_>>>()?;
        let streams = streams.iter().zip(&shards).map(|(stream, (query, key, value))| Stream {
            query: query.as_ref(),
            key,
            value,
            spans: stream.spans,
        });
        self.attention_on_local_heads(&streams.collect::<Vec<_>>(), op)
    }

    /// This rank's heads of `x`, under tensor parallelism.
    pub fn local_heads(self, x: &Tensor, num_heads: usize) -> Result<Tensor> {
        self.group(Axis::Tensor)
            .map_or(Ok(x.clone()), |group| shard_heads(x, num_heads, group.rank))
    }

    /// The reverse of [`local_heads`](Self::local_heads).
    pub fn all_heads(self, shard: &Tensor) -> Result<Tensor> {
        self.group(Axis::Tensor).map_or(Ok(shard.clone()), |group| self.gather_heads(group, shard))
    }

    /// As [`attention`](Self::attention), for streams that have only this rank's heads. `op` and the
    /// outputs have all heads.
    pub fn attention_on_local_heads(
        self,
        streams: &[Stream],
        op: Attention,
    ) -> Result<Vec<Tensor>> {
        let Some(group) = self.group(Axis::Tensor) else {
            return self.sequence_parallel(streams, op);
        };
        let attended = self.sequence_parallel(streams, shard_op(op, group.rank))?;
        attended.iter().map(|shard| self.gather_heads(group, shard)).collect()
    }

    /// Every rank has as many query heads.
    pub(super) fn gather_heads(self, group: Group, attended: &Tensor) -> Result<Tensor> {
        group.gather_columns(self.kernels, attended, attended.dim(1)? * group.rank.size)
    }

    fn sequence_parallel(self, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
        // Cross-attention's keys are a prompt's, which every rank holds in full.
        let lengths = self.sequence_lengths.filter(|_| op.queries.is_none());
        match (self.group(Axis::Sequence).zip(lengths), streams) {
            (None, _) => self.local_attention(streams, op),
            (Some((group, lengths)), &[Stream { query: Some(query), key, value, spans }]) => {
                Ok(vec![self.ulysses(group, [query, key, value], spans, lengths, op)?])
            }
            _ => candle_core::bail!("only one stream's tokens can be divided among ranks"),
        }
    }

    /// Ulysses (Jacobs et al., 2023): ranks trade some tokens of all heads for all tokens of some
    /// heads, attend, and trade back. `lengths` are the samples' whole lengths.
    fn ulysses(
        self,
        group: Group,
        inputs: [&Tensor; 3],
        spans: &[Span],
        lengths: &[usize],
        op: Attention,
    ) -> Result<Tensor> {
        let heads = [op.heads, op.kv_heads, op.kv_heads];
        let for_peer = |rank| {
            let kinds = inputs.into_iter().zip(heads);
            let pieces = kinds.flat_map(|kind| spans.iter().map(move |span| (kind, span)));
            pieces
                .map(|((x, num_heads), span)| rows(&shard_heads(x, num_heads, rank)?, &span.rows))
                .collect()
        };
        let head_dim = inputs[0].dim(1)? / op.heads;
        let shape = |from: GroupRank, index: usize| {
            let width = group.rank.heads(heads[index / spans.len()]).len() * head_dim;
            [from.shard(lengths[index % spans.len()]).len(), width]
        };
        // Indexed by rank, then by query, key or value, then by sample.
        let received =
            group.all_to_all(group.ranks().map(for_peer).collect::<Result<_>>()?, shape)?;
        let [query, key, value] = [0, 1, 2].map(|kind| {
            let indices = kind * spans.len()..(kind + 1) * spans.len();
            let pieces = indices.flat_map(|index| received.iter().map(move |from| &from[index]));
            self.kernels.concat(&pieces.collect::<Vec<_>>(), 0)
        });
        let mut full_spans = Vec::new();
        let mut rank_rows = vec![Vec::new(); received.len()];
        let mut end = 0;
        for sample in 0..spans.len() {
            let start = end;
            for (pieces, ranges) in received.iter().zip(&mut rank_rows) {
                let first = end;
                end += pieces[sample].dim(0)?;
                ranges.push(first..end);
            }
            full_spans.push(Span::from(start..end));
        }
        drop(received);

        let stream =
            Stream { query: Some(&query?), key: &key?, value: &value?, spans: &full_spans };
        let attended = self.local_attention(&[stream], shard_op(op, group.rank))?.swap_remove(0);
        let cut = |ranges: &Vec<_>| ranges.iter().map(|range| rows(&attended, range)).collect();
        let width = attended.dim(1)?;
        let shape = |_, sample: usize| [spans[sample].rows.len(), width];
        let returned =
            group.all_to_all(rank_rows.iter().map(cut).collect::<Result<_>>()?, shape)?;
        let by_rank = returned.iter().map(|pieces| self.kernels.concat(pieces, 0));
        self.kernels.concat(&by_rank.collect::<Result<Vec<_>>>()?, 1)
    }
}
