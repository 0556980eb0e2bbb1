//! A TCP proxy that can go silent without closing anything, as a load balancer does.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::Notify;

use super::own_address;

pub struct Proxy {
    pub address: SocketAddr,
    stall: Arc<Notify>,
    _runtime: Runtime,
}

impl Proxy {
    pub fn to(target: SocketAddr) -> Self {
        let (address, stall, runtime) = (own_address(), Arc::new(Notify::new()), Runtime::new().unwrap());
        let (listener, stalled) = (runtime.block_on(TcpListener::bind(address)).unwrap(), stall.clone());
        runtime.spawn(async move {
            while let Ok((mut client, _)) = listener.accept().await {
                let (mut server, stalled) = (TcpStream::connect(target).await.unwrap(), stalled.clone());
                tokio::spawn(async move {
                    tokio::select! {
                        _ = tokio::io::copy_bidirectional(&mut client, &mut server) => {}
                        () = stalled.notified() => std::future::pending().await,
                    }
                });
            }
        });
        Self { address, stall, _runtime: runtime }
    }

    /// The open connections stay open and carry nothing more. New ones work.
    pub fn stall(&self) {
        self.stall.notify_waiters();
    }
}
