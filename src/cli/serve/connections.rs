//! The server's threads and sockets, from the first connection to the last.

use std::{
    convert::Infallible,
    io,
    net::{SocketAddr, TcpListener},
    sync::{Arc, mpsc::Receiver},
    thread::{self, JoinHandle},
    time::Duration,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    server::graceful::GracefulShutdown,
};
use shardstep::models::Result;
use tokio::{
    runtime,
    sync::{Notify, Semaphore},
    time::{sleep, timeout},
};
use tokio_io_timeout::TimeoutStream;

use super::{Server, routes};
use crate::cli::driver::Report;

/// Connections that the kernel holds until they are accepted, as while the model loads.
const BACKLOG: i32 = 4096;
/// Connections beyond one for each answer that the queue has room for.
const SPARE_CONNECTIONS: usize = 1024;
const MAX_HEADER_BYTES: usize = 64 << 10;
/// Threads that stream answers, and threads that parse and tokenize requests.
const WRITERS: usize = 2;
const READERS: usize = 4;
/// The wait after `accept` has failed, as it does when no file descriptor is left.
const RETRY: Duration = Duration::from_millis(20);
/// How long clients have to hear that the engine has failed.
const FAREWELL: Duration = Duration::from_millis(500);

/// A socket on the first of `addresses` that can be bound.
pub fn listen(addresses: &[SocketAddr]) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(addresses)?;
    socket2::SockRef::from(&listener).listen(BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Serves until a signal has come and all requests are answered, which ends the driver too, or until the driver fails.
pub fn start(listener: TcpListener, server: Server, reports: Receiver<Report>) -> Result<JoinHandle<()>> {
    rlimit::increase_nofile_limit(u64::MAX)
        .map_err(|error| format!("cannot raise the limit on open files: {error}"))?;
    let runtime = runtime::Builder::new_multi_thread()
        .worker_threads(WRITERS)
        .max_blocking_threads(READERS)
        .thread_name("http")
        .enable_all()
        .build()?;
    let listener = runtime.block_on(async { tokio::net::TcpListener::from_std(listener) })?;
    let (board, closing) = (server.queue.board(), Arc::new(Notify::new()));
    let accepting = runtime.spawn(accept(listener, Arc::new(server), closing.clone()));
    let dispatch = move || {
        for report in reports {
            if report.is_signalled {
                closing.notify_one();
            }
            board.deliver(report);
        }
        board.close();
        closing.notify_one();
        runtime.block_on(async { timeout(FAREWELL, accepting).await.ok() });
        runtime.shutdown_background();
    };
    Ok(thread::Builder::new().name("dispatch".into()).spawn(dispatch)?)
}

async fn accept(listener: tokio::net::TcpListener, server: Arc<Server>, closing: Arc<Notify>) {
    let (open, mut http) = (GracefulShutdown::new(), http1::Builder::new());
    let seats = Arc::new(Semaphore::new(server.queue.capacity + SPARE_CONNECTIONS));
    http.timer(TokioTimer::new())
        .header_read_timeout(server.client_timeout)
        .max_header_size(MAX_HEADER_BYTES);
    loop {
        let accepted = tokio::select! {
            () = closing.notified() => break,
            accepted = listener.accept() => accepted,
        };
        let Ok((socket, _)) = accepted else {
            sleep(RETRY).await;
            continue;
        };
        socket.set_nodelay(true).ok();
        let mut socket = TimeoutStream::new(socket);
        socket.set_write_timeout(Some(server.client_timeout));
        let (seat, server) = (seats.clone().try_acquire_owned(), server.clone());
        let has_seat = seat.is_ok();
        let service = service_fn(move |request| {
            let response = routes::respond(server.clone(), request, has_seat);
            async { Ok::<_, Infallible>(response.await) }
        });
        let connection = http.keep_alive(has_seat).serve_connection(TokioIo::new(Box::pin(socket)), service);
        let connection = open.watch(connection);
        // A connection that fails is dropped with its request, which cancels that.
        tokio::spawn(async move { drop((connection.await, seat)) });
    }
    drop(listener);
    eprintln!("note: stopping, with {} answers left to finish", server.queue.admitted());
    open.shutdown().await;
}
