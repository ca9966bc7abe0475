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
use super::unread::discarding_the_rest;
use crate::files::max_open_files;
use crate::options::ServerOptions;

/// After a failed accept, such as for want of file descriptors.
const RETRY: Duration = Duration::from_millis(50);

/// Descriptors that connections leave for the files that the engine opens.
const SPARE_FILES: usize = 64;

/// A connection's buffer for reading, and for writing. It is also the limit on a request's headers.
const BUFFER_BYTES: usize = 128 << 10;

/// Whether it is larger than the buffer that a connection starts with.
fn grows_buffers(request: &Request<Incoming>) -> bool {
    const FIRST_BUFFER_BYTES: u64 = 8 << 10;
    let headers = request.headers().iter().map(|(name, value)| name.as_str().len() + value.len());
    let head = headers.sum::<usize>()
        + request.uri().path_and_query().map_or(0, |path| path.as_str().len());
    request
        .body()
        .size_hint()
        .upper()
        .is_none_or(|body| body.saturating_add(head as u64) > FIRST_BUFFER_BYTES)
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
    places: Arc<Semaphore>,
    /// With fewer places free than this, connections close after their replies, so that idle ones
    /// cannot keep new clients out.
    reserve: usize,
    /// A connection keeps the buffers that a large request grew. With fewer places free than this, the
    /// open ones could fill a quarter of the memory budget so, and such a request closes its own.
    buffered_reserve: usize,
    patience: Duration,
    /// Each open connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Connections {
    pub fn new(router: Router, options: &ServerOptions) -> Self {
        let files = max_open_files();
        let places = options.max_connections.min(files.saturating_sub(SPARE_FILES).max(files / 2));
        let buffered =
            options.memory_budget_bytes.unwrap_or(f64::INFINITY) / (8 * BUFFER_BYTES) as f64;
        Self {
            router,
            places: Arc::new(Semaphore::new(places)),
            reserve: places.div_ceil(32),
            buffered_reserve: places.saturating_sub(buffered as usize),
            patience: Duration::from_secs_f64(options.client_timeout),
            closing: watch::Sender::new(false),
        }
    }

    /// Never returns; dropping it closes the port.
    pub async fn accept(&self, listener: TcpListener) {
        while let Ok(place) = self.places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(RETRY).await;
                continue;
            };
            stream.set_nodelay(true).ok();
            let (router, mut closing) = (self.router.clone(), self.closing.subscribe());
            let patience = self.patience;
            let Self { reserve, buffered_reserve, .. } = *self;
            let places = self.places.clone();
            let service = hyper::service::service_fn(move |request| {
                let places = places.clone();
                let reserve =
                    if grows_buffers(&request) { reserve.max(buffered_reserve) } else { reserve };
                router.clone().call(discarding_the_rest(request, patience)).map_ok(
                    move |mut response| {
                        if places.available_permits() < reserve {
                            response
                                .headers_mut()
                                .insert(header::CONNECTION, HeaderValue::from_static("close"));
                        }
                        response
                    },
                )
            });
            let stream =
                TokioIo::new(Impatient { stream, pace: Pace::new(patience), stalled: None });
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder
                .timer(TokioTimer::new())
                .header_read_timeout(patience)
                .max_buf_size(BUFFER_BYTES);
            let connection = builder.serve_connection(stream, service);
            tokio::spawn(async move {
                let (mut connection, _place) = (pin!(connection), place);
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
struct Impatient {
    stream: TcpStream,
    pace: Pace,
    stalled: Option<Stall>,
}

struct Stall {
    since: Instant,
    deadline: Pin<Box<Sleep>>,
}

impl AsyncRead for Impatient {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(context, buffer)
    }
}

impl AsyncWrite for Impatient {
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
