//! Accepting connections, dropping those that stall, and closing them all gracefully.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use axum::Router;
use axum::http::{HeaderValue, Request, header};
use futures_util::TryFutureExt;
use hyper::body::{Body as _, Incoming};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::Sleep;
use tower_service::Service;

use super::pace::Pace;
use super::unread::drain_on_drop;
use crate::files::max_open_files;
use crate::options::ServerOptions;

/// After a failed accept, such as for want of file descriptors.
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

/// Descriptors that connections leave for the files that the engine opens.
const SPARE_FILES: usize = 64;

/// A connection's buffer for reading, and for writing. It is also the limit on a request's headers.
const BUFFER_BYTES: usize = 128 << 10;

/// Whether the request is larger than the buffer that a connection starts with.
fn grows_buffers(request: &Request<Incoming>) -> bool {
    const FIRST_BUFFER_BYTES: u64 = 8 << 10;
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    let head = headers.sum::<usize>()
        + request.uri().path_and_query().map_or(0, |path| path.as_str().len());
    let body = request.body().size_hint().upper();
    body.is_none_or(|body| body.saturating_add(head as u64) > FIRST_BUFFER_BYTES)
}

/// The usual limit of 1024 open files is less than a full queue needs.
pub fn raise_open_file_limit() {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls take a pointer to a live `rlimit`. If either fails, the old limit stays.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &raw mut limit) == 0 {
            limit.rlim_cur = limit.rlim_cur.max(limit.rlim_max.min(1 << 20));
            libc::setrlimit(libc::RLIMIT_NOFILE, &raw const limit);
        }
    }
}

pub struct Connections {
    router: Router,
    permits: Arc<Semaphore>,
    /// With fewer permits free than this, connections close after their replies, so that idle ones
    /// cannot keep new clients out.
    min_free: usize,
    /// A connection keeps the buffers that a large request grew. With fewer permits free than this,
    /// such buffers could fill a quarter of the memory budget, so a large request closes its connection.
    min_free_for_large: usize,
    client_timeout: Duration,
    /// Each open connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Connections {
    pub fn new(router: Router, options: &ServerOptions) -> Self {
        let files = max_open_files();
        let permits = options.max_connections.min(files.saturating_sub(SPARE_FILES).max(files / 2));
        let buffered =
            options.memory_budget_bytes.unwrap_or(f64::INFINITY) / (8 * BUFFER_BYTES) as f64;
        Self {
            router,
            permits: Arc::new(Semaphore::new(permits)),
            min_free: permits.div_ceil(32),
            min_free_for_large: permits.saturating_sub(buffered as usize),
            client_timeout: Duration::from_secs_f64(options.client_timeout),
            closing: watch::Sender::new(false),
        }
    }

    /// Never returns; dropping it closes the port.
    pub async fn accept(&self, listener: TcpListener) {
        while let Ok(permit) = self.permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let router = self.router.clone();
            let mut closing = self.closing.subscribe();
            let client_timeout = self.client_timeout;
            let Self { min_free, min_free_for_large, .. } = *self;
            let permits = self.permits.clone();
            let service = hyper::service::service_fn(move |request| {
                let permits = permits.clone();
                let for_buffers = if grows_buffers(&request) { min_free_for_large } else { 0 };
                let response = router.clone().call(drain_on_drop(request, client_timeout));
                response.map_ok(move |mut response| {
                    if permits.available_permits() < min_free.max(for_buffers) {
                        let close = HeaderValue::from_static("close");
                        response.headers_mut().insert(header::CONNECTION, close);
                    }
                    response
                })
            });
            let stream = PacedStream { stream, pace: Pace::new(client_timeout), stalled: None };
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(client_timeout);
            builder.max_buf_size(BUFFER_BYTES);
            let connection = builder.serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move {
                let _permit = permit;
                let mut connection = pin!(connection);
                tokio::select! {
                    _ = connection.as_mut() => return,
                    _ = closing.changed() => connection.as_mut().graceful_shutdown(),
                }
                connection.await.ok();
            });
        }
    }

    /// Returns when every connection has finished the request that it is on.
    pub async fn close(&self) {
        self.closing.send_replace(true);
        self.closing.closed().await;
    }
}

/// A stream whose writes fail once the peer has been reading too slowly for a while.
struct PacedStream {
    stream: TcpStream,
    pace: Pace,
    stalled: Option<Stall>,
}

struct Stall {
    since: Instant,
    deadline: Pin<Box<Sleep>>,
}

impl AsyncRead for PacedStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for PacedStream {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.stream).poll_write_vectored(context, slices);
        if let Poll::Ready(outcome) = &written {
            let waited = self.stalled.take().map_or(Duration::ZERO, |stall| stall.since.elapsed());
            self.pace.moved(*outcome.as_ref().unwrap_or(&0), waited);
            return written;
        }
        let allowance = self.pace.allowance();
        let stall = self.stalled.get_or_insert_with(|| Stall {
            since: Instant::now(),
            deadline: Box::pin(tokio::time::sleep(allowance)),
        });
        stall.deadline.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    /// Without this, hyper would copy a reply's tensors into one buffer.
    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(context)
    }
}
