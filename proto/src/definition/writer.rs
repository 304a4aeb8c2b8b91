//! Writing a spec as a definition.
