use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};

use crate::refusal::Refusal;
use crate::request::Fields;
use crate::service::Service;

const ROUTES: &str = "this server has POST /translate, and GET /languages, /health and /metrics";

pub fn router(service: Service) -> Router {
    Router::new()
        .route("/translate", post(translate))
        .route("/languages", get(languages).post(languages))
        .route("/health", get(health))
        .route("/metrics", get(metrics))
        .fallback(async || Refusal(StatusCode::NOT_FOUND, ROUTES.into()))
        .method_not_allowed_fallback(async || Refusal(StatusCode::METHOD_NOT_ALLOWED, ROUTES.into()))
        .with_state(Arc::new(service))
}

async fn translate(State(service): State<Arc<Service>>, request: Request) -> Response {
    let _timer = service.metrics.request_seconds.start_timer();
    let answer = async {
        let fields = Fields::read(request).await?;
        service.keys.as_ref().map_or(Ok(()), |keys| keys.check(fields.api_key()))?;
        Service::translate(&service, fields.into_request()?).await.map(Json)
    };
    let response = answer.await.into_response();
    service.metrics.requests.with_label_values(&[response.status().as_str()]).inc();
    response
}

async fn languages(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], service.listing.clone())
}

async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, Refusal> {
    match service.metrics.is_ready.get() {
        0 => Err(Refusal::unavailable("the workers are being started again")),
        _ => Ok(Json(json!({ "status": "ok" }))),
    }
}

async fn metrics(State(service): State<Arc<Service>>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, prometheus::TEXT_FORMAT)], service.metrics.text())
}
