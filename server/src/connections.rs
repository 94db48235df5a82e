//! Accepting connections, within limits, until a signal comes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use lockstep_coordinator::stop_signals;
use tokio::io::AsyncWriteExt;
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};

use crate::limits::{CLIENT_TIMEOUT, CONNECTIONS, HEAD_BYTES};
use crate::metrics::Metrics;

/// For tokenizing and detokenizing. The workers need the cores.
const TEXT_THREADS: usize = 2;
const PAUSE: Duration = Duration::from_millis(100);
/// Closing a socket with unread bytes resets it, and the client loses the answer. So some are kept for a moment.
const LINGERING_SOCKETS: usize = 128;
const LINGER: Duration = Duration::from_secs(1);

pub struct Connections {
    runtime: Runtime,
    listener: TcpListener,
    signals: mpsc::Receiver<()>,
    router: Router,
    metrics: Arc<Metrics>,
}

impl Connections {
    /// From now on, a signal ends [`Self::run`] and not the process.
    pub fn new(listener: std::net::TcpListener, router: Router, metrics: Arc<Metrics>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().max_blocking_threads(TEXT_THREADS).enable_all().build()?;
        let _entered = runtime.enter();
        let (sender, signals) = mpsc::channel(1);
        for number in stop_signals() {
            let mut arrivals = signal(SignalKind::from_raw(number))?;
            let sender = sender.clone();
            runtime.spawn(async move { while arrivals.recv().await.is_some() && sender.send(()).await.is_ok() {} });
        }
        // The standard library's backlog of 128 would make a burst of clients wait a second to try again.
        rustix::net::listen(&listener, 2 * CONNECTIONS as i32)?;
        listener.set_nonblocking(true)?;
        Ok(Self { listener: TcpListener::from_std(listener)?, runtime, signals, router, metrics })
    }

    pub fn run(self) {
        let Self { runtime, listener, mut signals, router, metrics } = self;
        runtime.block_on(async {
            let open = GracefulShutdown::new();
            tokio::select! {
                _ = signals.recv() => {}
                () = accept(listener, &open, &router, &metrics) => {}
            }
            tracing::info!("finishing the requests that are under way; another signal stops at once");
            let insisted = async {
                // A wrapper may pass on a signal that also came directly.
                sleep(LINGER).await;
                while signals.try_recv().is_ok() {}
                signals.recv().await
            };
            tokio::select! {
                _ = insisted => {}
                () = open.shutdown() => {}
            }
        });
    }
}

async fn accept(listener: TcpListener, open: &GracefulShutdown, router: &Router, metrics: &Arc<Metrics>) {
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(CLIENT_TIMEOUT).max_buf_size(HEAD_BYTES);
    let lingering = Arc::new(Semaphore::new(LINGERING_SOCKETS));
    loop {
        let Ok((mut stream, _)) = listener.accept().await else {
            // Most likely the process is out of files, until some connection ends.
            sleep(PAUSE).await;
            continue;
        };
        if metrics.connections.get() >= CONNECTIONS as i64 {
            metrics.refused_connections.inc();
            let permit = Arc::clone(&lingering).try_acquire_owned();
            tokio::spawn(async move {
                drop(stream.write_all(too_many_connections().as_bytes()).await);
                if permit.is_ok() {
                    linger(stream).await;
                }
            });
            continue;
        }
        drop(stream.set_nodelay(true));
        #[cfg(target_os = "linux")]
        let _ = rustix::net::sockopt::set_tcp_user_timeout(&stream, CLIENT_TIMEOUT.as_millis() as u32);
        let connection =
            open.watch(http.serve_connection(TokioIo::new(stream), TowerToHyperService::new(router.clone())));
        let metrics = Arc::clone(metrics);
        metrics.connections.inc();
        tokio::spawn(async move {
            // As a task of its own, so that even a panic is counted off.
            drop(tokio::spawn(connection).await);
            metrics.connections.dec();
        });
    }
}

fn too_many_connections() -> String {
    let body = format!(r#"{{"error":"the server has its limit of {CONNECTIONS} connections; try again"}}"#);
    format!(
        "HTTP/1.1 503 Service Unavailable\r\ncontent-type: application/json\r\ncontent-length: {}\r\nretry-after: 1\r\n\
         connection: close\r\n\r\n{body}",
        body.len()
    )
}

async fn linger(mut stream: TcpStream) {
    drop(stream.shutdown().await);
    drop(timeout(LINGER, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await);
}
