//! Accepting connections, dropping those that stall, and closing them all gracefully.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::Sleep;
use tower_service::Service;

use super::unread::discarding_the_rest;
use crate::config::ServerOptions;

/// After a failed accept, such as for want of file descriptors.
const RETRY: Duration = Duration::from_millis(50);

/// The usual limit of 1024 open files is less than a full queue needs.
pub fn allow_many_files() {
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
    patience: Duration,
    /// Each open connection holds a receiver.
    closing: watch::Sender<bool>,
}

impl Connections {
    pub fn new(router: Router, options: &ServerOptions) -> Self {
        Self {
            router,
            places: Arc::new(Semaphore::new(options.max_connections)),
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
            let service = hyper::service::service_fn(move |request| {
                router.clone().call(discarding_the_rest(request, patience))
            });
            let stream = TokioIo::new(Impatient { stream, patience, stalled: None });
            let mut builder = hyper::server::conn::http1::Builder::new();
            builder.timer(TokioTimer::new()).header_read_timeout(patience);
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

/// A stream whose writes fail once the peer has read nothing for a while.
struct Impatient {
    stream: TcpStream,
    patience: Duration,
    stalled: Option<Pin<Box<Sleep>>>,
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
        if written.is_ready() {
            self.stalled = None;
            return written;
        }
        let patience = self.patience;
        let stalled = self.stalled.get_or_insert_with(|| Box::pin(tokio::time::sleep(patience)));
        stalled.as_mut().poll(context).map(|()| Err(io::ErrorKind::TimedOut.into()))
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
