//! Requests to the API server, with a time limit and an error that says what was being done.

use std::{error::Error, time::Duration};

use kube::{core::Status, runtime::watcher};

const TIME_LIMIT: Duration = Duration::from_secs(15);

/// A request that failed. `action` completes "cannot …", as in `list pods`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RequestError {
    /// The API server answered with an error.
    #[error("cannot {action}: {}", status.message)]
    Refused { action: String, status: Box<Status> },
    /// The request did not get there, or the answer could not be read.
    #[error("cannot {action}")]
    Failed { action: String, source: Box<kube::Error> },
    #[error("cannot {action}: the API server gave no answer for {} s", TIME_LIMIT.as_secs())]
    TimedOut { action: String },
    #[error("cannot {action}")]
    WatchFailed { action: String, source: Box<watcher::Error> },
}

impl RequestError {
    /// Whether this identity lacks the right to make the request.
    pub fn is_forbidden(&self) -> bool {
        self.status_code() == Some(403)
    }

    /// Whether the object, or its whole kind, does not exist.
    pub fn is_not_found(&self) -> bool {
        self.status_code() == Some(404)
    }

    pub(crate) fn is_conflict(&self) -> bool {
        self.status_code() == Some(409)
    }

    fn status_code(&self) -> Option<u16> {
        match self {
            Self::Refused { status, .. } => Some(status.code),
            _ => None,
        }
    }

    pub(crate) fn of_request(action: &str, error: kube::Error) -> Self {
        let action = action.to_owned();
        match error {
            kube::Error::Api(status) => Self::Refused { action, status },
            error => Self::Failed { action, source: Box::new(error) },
        }
    }

    pub(crate) fn of_watch(resource: &str, error: watcher::Error) -> Self {
        let action = format!("watch {resource}");
        match error.source().and_then(|source| source.downcast_ref()) {
            Some(kube::Error::Api(status)) => Self::Refused { action, status: status.clone() },
            _ => Self::WatchFailed { action, source: Box::new(error) },
        }
    }
}

/// Waits for `request` for a limited time. `action` says what it does, as in `list pods`.
pub async fn bounded_request<T>(
    action: &str,
    request: impl Future<Output = kube::Result<T>>,
) -> Result<T, RequestError> {
    match tokio::time::timeout(TIME_LIMIT, request).await {
        Ok(reply) => reply.map_err(|error| RequestError::of_request(action, error)),
        Err(_) => Err(RequestError::TimedOut { action: action.to_owned() }),
    }
}

#[cfg(test)]
mod tests {
    use std::io;

    use gpudra_model::cause_chain;

    use super::*;

    #[test]
    fn an_error_keeps_its_source_and_is_worded_once() {
        let status = Status { code: 403, message: "pods is forbidden".into(), ..Status::default() };
        let refused = RequestError::of_request("list pods", kube::Error::Api(Box::new(status)));
        assert!(refused.is_forbidden());
        assert_eq!(cause_chain(&refused), "cannot list pods: pods is forbidden");

        let broken = RequestError::of_request("list pods", kube::Error::ReadEvents(io::Error::other("cut off")));
        assert!(broken.source().is_some());
        let text = cause_chain(&broken);
        assert!(text.starts_with("cannot list pods: ") && text.matches("cut off").count() == 1, "{text}");
    }
}
