//! Attention among ranks, each of which takes some of the heads.

use std::ops::Range;

use candle_core::Result;
use rollflow_kernels::Tensor;
use rollflow_kernels::{Attention, PageShape, Paged, Span, Stream};

use super::ForwardContext;
use crate::parallel::{Axis, Group, GroupRank, Topology};

/// A seat's heads of a matrix that has `heads` side by side.
fn own_heads(x: &Tensor, heads: usize, seat: GroupRank) -> Result<Tensor> {
    let (width, own) = (x.dim(1)? / heads, seat.heads(heads));
    x.narrow(1, own.start * width, own.len() * width)
}

fn for_seat<'a>(op: Attention<'a>, seat: GroupRank) -> Attention<'a> {
    let [heads, key_heads] = [op.heads, op.key_heads].map(|all| seat.heads(all).len());
    Attention { heads, key_heads, ..op }
}

fn rows(x: &Tensor, rows: &Range<usize>) -> Result<Tensor> {
    x.narrow(0, rows.start, rows.len())
}

/// What one rank keeps of a model's pages: its own layers, and its own heads of those.
pub fn shard_kv_cache(whole: PageShape, topology: Topology, rank: usize) -> PageShape {
    let [stage, seat] = [Axis::Pipeline, Axis::Tensor].map(|axis| topology.group_rank(axis, rank));
    let [heads, key_heads] = [whole.heads, whole.key_heads].map(|all| seat.heads(all).len());
    PageShape { layers: stage.shard(whole.layers).len(), heads, key_heads, ..whole }
}

impl ForwardContext<'_> {
    /// Returns an output for each stream that has queries: its samples' rows, one after another.
    pub fn attention(self, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
        let Some(group) = self.group(Axis::Tensor) else { return self.attend(streams, op) };
        let own = |stream: &Stream| {
            let query = stream.query.map(|query| own_heads(query, op.heads, group.rank));
            let [key, value] =
                [stream.key, stream.value].map(|x| own_heads(x, op.key_heads, group.rank));
            Ok((query.transpose()?, key?, value?))
        };
        let parts = streams.iter().map(own).collect::<Result<Vec<_>>>()?;
        let streams = streams.iter().zip(&parts).map(|(whole, (query, key, value))| Stream {
            query: query.as_ref(),
            key,
            value,
            spans: whole.spans,
        });
        let mixed = self.attend(&streams.collect::<Vec<_>>(), for_seat(op, group.rank))?;
        mixed.iter().map(|own| group.all_gather(self.kernels, own, 1)).collect()
    }

    fn attend(self, streams: &[Stream], op: Attention) -> Result<Vec<Tensor>> {
        // Cross-attention's keys are a prompt's, which every rank has whole.
        match (
            self.group(Axis::Sequence).filter(|_| self.has_part && op.queries.is_none()),
            streams,
        ) {
            (None, _) => self.local_attention(streams, op),
            (Some(group), &[Stream { query: Some(query), key, value, spans }]) => {
                Ok(vec![self.attend_across(group, [query, key, value], spans, op)?])
            }
            _ => candle_core::bail!("only one stream's tokens can be divided among ranks"),
        }
    }

    /// Ulysses (Jacobs et al., 2023): ranks trade some tokens of all heads for all tokens of some
    /// heads, attend, and trade back.
    fn attend_across(
        self,
        group: Group,
        inputs: [&Tensor; 3],
        spans: &[Span],
        op: Attention,
    ) -> Result<Tensor> {
        let heads = [op.heads, op.key_heads, op.key_heads];
        let for_peer = |seat| {
            let kinds = inputs.into_iter().zip(heads);
            let pieces = kinds.flat_map(|kind| spans.iter().map(move |span| (kind, span)));
            pieces.map(|((x, all), span)| rows(&own_heads(x, all, seat)?, &span.rows)).collect()
        };
        // By seat, then by kind, then by sample.
        let given = group.all_to_all(group.ranks().map(for_peer).collect::<Result<_>>()?)?;
        let samples = spans.len();
        let [query, key, value] = [0, 1, 2].map(|kind| {
            let pieces =
                (0..samples).flat_map(|at| given.iter().map(move |own| &own[kind * samples + at]));
            self.kernels.concat(&pieces.collect::<Vec<_>>(), 0)
        });
        let (mut whole_spans, mut places, mut end) = (Vec::new(), vec![Vec::new(); given.len()], 0);
        for sample in 0..samples {
            let start = end;
            for (own, places) in given.iter().zip(&mut places) {
                let first = end;
                end += own[sample].dim(0)?;
                places.push(first..end);
            }
            whole_spans.push(Span::from(start..end));
        }
        drop(given);

        let stream =
            Stream { query: Some(&query?), key: &key?, value: &value?, spans: &whole_spans };
        let mixed = self.local_attention(&[stream], for_seat(op, group.rank))?.swap_remove(0);
        let lists = places.iter().map(|own| own.iter().map(|own| rows(&mixed, own)).collect());
        let returned = group.all_to_all(lists.collect::<Result<_>>()?)?;
        let by_seat = returned.iter().map(|own| self.kernels.concat(own, 0));
        self.kernels.concat(&by_seat.collect::<Result<Vec<_>>>()?, 1)
    }

    /// The same over pages, which hold only this rank's heads.
    pub(super) fn attend_paged(
        self,
        paged: Paged,
        layer: usize,
        [query, key, value]: [&Tensor; 3],
        op: Attention,
    ) -> Result<Tensor> {
        let layer = layer - self.first_layer;
        let Some(group) = self.group(Axis::Tensor) else {
            return self.kernels.attend_paged(paged, layer, [query, key, value]);
        };
        let query = own_heads(query, op.heads, group.rank)?;
        let [key, value] = [key, value].map(|x| own_heads(x, op.key_heads, group.rank));
        let mixed = self.kernels.attend_paged(paged, layer, [&query, &key?, &value?])?;
        group.all_gather(self.kernels, &mixed, 1)
    }
}
