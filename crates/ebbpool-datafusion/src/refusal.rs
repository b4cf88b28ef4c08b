//! Recognising an error that means that a query has run out of memory.

use datafusion::error::DataFusionError;

use crate::version;

/// The message of the refusal behind `error`, if there is one.
pub(crate) fn refusal(error: &DataFusionError) -> Option<&str> {
    match version::hidden_refusal(error).unwrap_or_else(|| error.find_root()) {
        DataFusionError::ResourcesExhausted(message) => Some(message),
        // A partial aggregation says so if it is refused while it has nothing to pass on.
        DataFusionError::Internal(message) if message.contains("ran out of memory") => {
            Some(message)
        }
        _ => None,
    }
}

/// Gives a refusal in any form the one that callers look for, and adds a sentence `about` the query.
pub(crate) fn explain(error: DataFusionError, about: impl FnOnce() -> String) -> DataFusionError {
    let explained =
        refusal(&error).map(|message| format!("{}. {}", message.trim_end_matches('.'), about()));
    explained.map_or(error, DataFusionError::ResourcesExhausted)
}
