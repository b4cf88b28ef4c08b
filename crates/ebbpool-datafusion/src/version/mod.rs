//! Everything that differs between the supported versions of DataFusion.
//!
//! Both modules have the same items. Those of `v55` work around faults that 56 has fixed, so the
//! folder can go when support for 55 does.

#[cfg(not(feature = "datafusion-56"))]
mod v55;
#[cfg(feature = "datafusion-56")]
mod v56;

#[cfg(not(feature = "datafusion-56"))]
pub(crate) use self::v55::*;
#[cfg(feature = "datafusion-56")]
pub(crate) use self::v56::*;
