//! Moving memory: serving a large request from scattered free spans, through a [view](super::views).

use std::collections::BTreeMap;
use std::ops::Range;

use super::homes::Homes;
use super::spans::{Class, Request, SpanId, Spans, State};
use super::supply::len;
use super::views::{Mapping, ViewId, Views};

/// A search looks at this many of the largest free spans, and at more only while it needs and gets whole handles.
const SPANS: usize = 16;
/// It tries this many of the latest views.
const VIEWS: usize = 16;

/// Bytes of a free span, by home address.
type Piece = (SpanId, Range<u64>);

/// How a request stands with its stream's memory.
pub enum Found {
    Block(SpanId),
    /// It can be served once the handles with these homes are mapped side by side.
    Movable(Vec<u64>),
    /// It cannot be without this many bytes more.
    Lacking(usize),
}

/// Free bytes in a row in a view.
struct Run {
    view: ViewId,
    address: u64,
    pieces: Vec<Piece>,
}

/// What a stitched block is made of.
pub struct Loan {
    pub view: ViewId,
    pub pieces: Vec<SpanId>,
}

pub struct Pages<H> {
    pub homes: Homes<H>,
    pub views: Views,
    /// By stitched block.
    pub loans: BTreeMap<SpanId, Loan>,
}

impl<H: Copy> Pages<H> {
    pub fn new(page: usize) -> Self {
        Self { homes: Homes::new(page), views: Views::default(), loans: BTreeMap::new() }
    }

    /// Serves a request from a view that exists. The choice of pieces depends on the free spans alone, so a
    /// repeating step finds the views that it made before.
    pub fn stitch(&mut self, spans: &mut Spans, request: Request) -> Found {
        let (pieces, mut free) = self.choose(spans, request);
        let lacking = request.size - pieces.iter().map(|(_, piece)| len(piece)).sum::<usize>();
        if lacking > 0 {
            return Found::Lacking(lacking);
        }
        let homes: Vec<_> = pieces.iter().flat_map(|(_, piece)| self.homes.under(piece.clone())).collect();
        let run = match self.views.find(&homes) {
            Some(view) => Some(Run { view, address: view + (pieces[0].1.start - homes[0]), pieces }),
            None => {
                free.sort_unstable_by_key(|(_, span)| span.start);
                let mut latest = self.views.latest().take(VIEWS);
                latest.find_map(|(view, mappings)| find_run(view, mappings, &free, request.size))
            }
        };
        run.map_or(Found::Movable(homes), |run| Found::Block(self.lend(spans, run, request)))
    }

    /// Up to a request's worth of free memory that could make one run, and the spans that it was chosen from.
    ///
    /// Only the ends of a run can be parts of handles: it takes the longest free end of one, then whole
    /// handles, and last the longest free start of one. A capture's own memory goes first.
    fn choose(&self, spans: &Spans, Request { stream, size, .. }: Request) -> (Vec<Piece>, Vec<Piece>) {
        let (mut head, mut tail, mut pieces, mut free) = (None, None, Vec::new(), Vec::new());
        let keep_longer = |best: &mut Option<Piece>, id, part: Range<u64>| {
            if len(&part) > best.as_ref().map_or(0, |(_, best)| len(best)) {
                *best = Some((id, part));
            }
        };
        let mut found = 0;
        for set in [spans.scratch(stream, Class::Large), spans.free(stream, Class::Large)] {
            let mut patience = if found < size { SPANS } else { 0 };
            let mut largest = set.largest(self.homes.page / 4);
            while patience > 0
                && let Some(id) = largest.next()
            {
                let span = spans[id].address..spans[id].end();
                let whole = self.homes.whole_handles(span.clone());
                if whole.start <= whole.end {
                    keep_longer(&mut head, id, span.start..whole.start);
                    keep_longer(&mut tail, id, whole.end..span.end);
                }
                if whole.is_empty() || found >= size {
                    patience -= 1;
                } else {
                    found += len(&whole);
                    pieces.push((id, whole));
                }
                free.push((id, span));
            }
        }
        // No view may have a handle twice, or a later run in it could have the same bytes twice.
        let home_of = |piece: &Piece| self.homes.under(piece.1.clone()).next();
        tail.take_if(|tail| head.as_ref().and_then(home_of) == home_of(tail));
        // The tail spares a whole handle from being cut, if it can.
        let mut left = size.saturating_sub(head.iter().chain(&tail).map(|(_, piece)| len(piece)).sum());
        pieces.retain_mut(|(_, piece): &mut Piece| {
            let Some(last) = left.min(len(piece)).checked_sub(1) else { return false };
            piece.end = self.homes.around(piece.start + last as u64).end;
            left = left.saturating_sub(len(piece));
            true
        });
        left = size;
        let cut = |(id, piece): Piece| {
            let bytes = left.min(len(&piece));
            left -= bytes;
            (bytes > 0).then_some((id, piece.start..piece.start + bytes as u64))
        };
        (head.into_iter().chain(pieces).chain(tail).map_while(cut).collect(), free)
    }

    fn lend(
        &mut self,
        spans: &mut Spans,
        Run { view, address, mut pieces }: Run,
        request: Request,
    ) -> SpanId {
        // From the top down, because the lower rest of a carved span keeps its id.
        pieces.sort_unstable_by_key(|(_, piece)| std::cmp::Reverse(piece.start));
        let lend = |(span, piece): Piece| {
            let id = spans.carve(span, piece.start, len(&piece));
            spans[id].state = State::Lent;
            id
        };
        let pieces = pieces.into_iter().map(lend).collect();
        let id = spans.add(address, request.size, request.stream, request.class);
        spans[id].is_stitched = true;
        self.views.enter(view);
        self.loans.insert(id, Loan { view, pieces });
        id
    }
}

/// The first `size` bytes in a row in a view that lie in the `free` spans, which are sorted.
fn find_run(view: ViewId, mappings: &[Mapping], free: &[Piece], size: usize) -> Option<Run> {
    let (mut run, mut pieces) = (0..0, Vec::<Piece>::new());
    for Mapping { home, addresses } in mappings {
        let handle = *home..home + len(addresses) as u64;
        let first = free.partition_point(|(_, span)| span.end <= handle.start);
        for (id, span) in free[first..].iter().take_while(|(_, span)| span.start < handle.end) {
            let start = span.start.max(handle.start);
            if addresses.start + (start - home) != run.end {
                run = addresses.start + (start - home)..addresses.start + (start - home);
                pieces.clear();
            }
            let end = span.end.min(handle.end).min(start + (size - len(&run)) as u64);
            run.end += end - start;
            match pieces.last_mut() {
                Some((last, piece)) if last == id && piece.end == start => piece.end = end,
                _ => pieces.push((*id, start..end)),
            }
            if len(&run) == size {
                return Some(Run { view, address: run.start, pieces });
            }
        }
    }
    None
}
