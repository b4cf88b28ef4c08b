use std::hash::Hash;

/// What a [`Cache`](crate::Cache) needs of its keys. Every type that meets the bounds implements it.
pub trait Key: Hash + Eq + Clone + Send + Sync + 'static {}

impl<K: Hash + Eq + Clone + Send + Sync + 'static> Key for K {}
