//! Giving free memory back to the kernel. Left alone, glibc keeps all that a large transfer has passed through.

use std::{convert::Infallible, ffi::c_int, time::Duration};

const TRIM_EVERY: Duration = Duration::from_secs(10);
/// From <malloc.h>.
const M_ARENA_MAX: c_int = -8;

#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "both take only numbers, and lock what they touch")]
unsafe extern "C" {
    safe fn mallopt(parameter: c_int, value: c_int) -> c_int;
    safe fn malloc_trim(pad: usize) -> c_int;
}

/// Before any thread starts. What one thread frees then serves another, and only the first arena can be trimmed whole.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    mallopt(M_ARENA_MAX, 1);
}

pub async fn keep_trimmed() -> Infallible {
    loop {
        tokio::time::sleep(TRIM_EVERY).await;
        #[cfg(target_env = "gnu")]
        malloc_trim(0);
    }
}
