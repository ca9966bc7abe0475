//! Discarding the part of a body that its route did not read.
//!
//! hyper would close the connection unannounced. A client that is still sending would then lose the
//! reply, and one that has finished would lose its next request.

use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::body::{Body, BodyDataStream, Bytes};
use axum::http::{Request, header};
use futures_util::{StreamExt, stream};
use hyper::body::{Body as _, Incoming};
use tokio::runtime::Handle;

/// Once the route drops the body, the rest has `timeout` in all to arrive.
pub fn drain_on_drop(request: Request<Incoming>, timeout: Duration) -> Request<Body> {
    // Such a client waits to be asked for its body, and reading would ask.
    if request.headers().contains_key(header::EXPECT) || request.body().is_end_stream() {
        return request.map(Body::new);
    }
    request.map(|body| {
        let mut body = DrainOnDrop { chunks: Some(Body::new(body).into_data_stream()), timeout };
        Body::from_stream(stream::poll_fn(move |context| body.poll(context)))
    })
}

struct DrainOnDrop {
    /// `None` once the body has ended or broken off.
    chunks: Option<BodyDataStream>,
    timeout: Duration,
}

impl DrainOnDrop {
    fn poll(&mut self, context: &mut Context) -> Poll<Option<Result<Bytes, axum::Error>>> {
        let Some(chunks) = &mut self.chunks else { return Poll::Ready(None) };
        let next = ready!(chunks.poll_next_unpin(context));
        if !matches!(next, Some(Ok(_))) {
            self.chunks = None;
        }
        Poll::Ready(next)
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if let (Some(mut chunks), Ok(runtime)) = (self.chunks.take(), Handle::try_current()) {
            let discard = async move { while let Some(Ok(_)) = chunks.next().await {} };
            runtime.spawn(tokio::time::timeout(self.timeout, discard));
        }
    }
}
