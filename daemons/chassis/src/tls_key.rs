//! The kind of key that every certificate of the fleet has.

use rcgen::{KeyPair, PKCS_ECDSA_P256_SHA256};

/// Not rcgen's default, P-384: checking its signatures took nearly half the CPU of a short command, and the
/// tokens and the key exchange are no stronger than P-256.
pub fn generate() -> Result<KeyPair, rcgen::Error> {
    KeyPair::generate_for(&PKCS_ECDSA_P256_SHA256)
}
