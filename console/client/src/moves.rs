//! Moving services and their data.
