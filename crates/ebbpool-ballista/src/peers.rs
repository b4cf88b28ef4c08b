use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use ballista_core::client::BallistaClient;
use ballista_core::client_pool::{BallistaClientPool, PooledClient};
use ballista_core::error::Result;
use ballista_core::extension::BallistaConfigGrpcEndpoint;
use ballista_core::utils::GrpcClientConfig;
use dashmap::DashMap;

type Peer = (String, u16, GrpcClientConfig);

/// Idle connections to other executors.
///
/// Ballista keeps these only for its own engine, in a private type. Without them every shuffle
/// read of a wrapped engine would connect anew.
pub(crate) struct Peers {
    idle: Arc<DashMap<Peer, Vec<(BallistaClient, Instant)>>>,
    time_to_live: Duration,
}

impl Peers {
    pub(crate) fn new(time_to_live: Duration) -> Self {
        Self { idle: Arc::default(), time_to_live }
    }
}

#[async_trait]
impl BallistaClientPool for Peers {
    async fn acquire(
        &self,
        host: &str,
        port: u16,
        config: &GrpcClientConfig,
        endpoint: Option<Arc<BallistaConfigGrpcEndpoint>>,
    ) -> Result<PooledClient> {
        self.evict_idle().await;
        let peer = (host.to_owned(), port, config.clone());
        let reused = self.idle.get_mut(&peer).and_then(|mut clients| clients.pop());
        let client = match reused {
            Some((client, _)) => client,
            None => {
                BallistaClient::try_new(
                    host,
                    port,
                    config.max_message_size,
                    config.use_tls,
                    endpoint,
                    config.io_retries_times,
                    config.io_retry_wait_time_ms,
                    config.initial_connection_window_size,
                    config.initial_stream_window_size,
                )
                .await?
            }
        };
        let idle = Arc::clone(&self.idle);
        let put_back = move |client| idle.entry(peer).or_default().push((client, Instant::now()));
        Ok(PooledClient::new(client, Box::new(put_back)))
    }

    async fn evict_idle(&self) {
        self.idle.retain(|_, clients| {
            clients.retain(|(_, since)| since.elapsed() < self.time_to_live);
            !clients.is_empty()
        });
    }
}

impl fmt::Debug for Peers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Peers").field("time_to_live", &self.time_to_live).finish_non_exhaustive()
    }
}
