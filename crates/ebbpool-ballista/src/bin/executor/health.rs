//! The probes of the stock executor. Ballista offers its own only with its whole binary's features.

use std::net::IpAddr;

use anyhow::{Context, Result};
use axum::Router;
use axum::http::StatusCode;
use axum::routing::get;
use ballista_executor::health::ExecutorHealth;
use tokio::net::TcpListener;

const DEFAULT_PORT: u16 = 50053;

/// Answers `/healthz` while the process lives, and `/readyz` while the scheduler hears from it.
pub(crate) async fn serve(host: IpAddr, port: Option<u16>, health: ExecutorHealth) -> Result<()> {
    let bound = TcpListener::bind((host, port.unwrap_or(DEFAULT_PORT))).await;
    let listener = match bound.context("cannot serve health probes; choose a --bind-health-port") {
        // Several executors may share a machine, and nobody has asked for their probes.
        Err(error) if port.is_none() => {
            log::warn!("{error:#}");
            return Ok(());
        }
        bound => bound?,
    };
    let ready = async move || match health.is_ready() {
        true => (StatusCode::OK, "ready\n"),
        false => (StatusCode::SERVICE_UNAVAILABLE, "the scheduler has not taken a heartbeat\n"),
    };
    let probes = Router::new().route("/healthz", get(async || "ok\n"));
    tokio::spawn(axum::serve(listener, probes.route("/readyz", get(ready))).into_future());
    Ok(())
}
