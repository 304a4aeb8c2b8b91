//! How much of a service's log each of its nodes keeps.

use serde::{Deserialize, Serialize};

use super::{FieldPath, field::Checked, unless};
use crate::{duration::Period, size::Size, v1};

const LEAST_SIZE: Size = Size(1 << 20);

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct LogRetention {
    pub keep: Period,
    /// On disk, of all its components together.
    pub max_size: Size,
}

impl Default for LogRetention {
    fn default() -> Self {
        Self { keep: Period::seconds(7 * 86_400), max_size: Size(200 << 20) }
    }
}

impl LogRetention {
    pub(super) fn read(wire: v1::LogRetention, at: &FieldPath) -> Checked<Self> {
        let keep = at.key("keep").optional(&wire.keep)?.unwrap_or(Self::default().keep);
        let max_size = at.key("max_size").optional(&wire.max_size)?.unwrap_or(Self::default().max_size);
        if keep < Period::seconds(1) {
            return Err(at
                .key("keep")
                .invalid("with no log kept, none could be shown; write a time like \"1h\""));
        }
        if max_size < LEAST_SIZE {
            return Err(at
                .key("max_size")
                .invalid(format!("{max_size} is too little; write {LEAST_SIZE} or more")));
        }
        Ok(Self { keep, max_size })
    }

    /// The default is nothing, so that it changes no digest.
    pub(super) fn to_wire(self) -> Option<v1::LogRetention> {
        let (Self { keep, max_size }, usual) = (self, Self::default());
        (self != usual).then(|| v1::LogRetention {
            keep: unless(keep, usual.keep),
            max_size: unless(max_size, usual.max_size),
        })
    }
}
