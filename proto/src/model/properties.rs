//! What must hold for every input to each parser.

use std::{
    fmt::{Debug, Display},
    net::IpAddr,
    path::{Component, Path},
    str::FromStr,
    time::Duration,
};

use proptest::{
    collection::vec,
    option,
    prelude::*,
    sample::select,
    test_runner::{Config, RngSeed},
};

use crate::{
    BadValue,
    duration::Period,
    names::{Hostname, SecretName, ServiceName, Target},
    size::Size,
    spec::{Device, ImageRef, PortMapping, Protocol, Volume},
};

const LABEL: &str = "[a-z0-9]([a-z0-9-]{0,20}[a-z0-9])?";
const HOSTNAME: &str = "([a-z0-9]{1,9}\\.){1,3}[a-z]{2,6}";
const IMAGE: &str = "([a-z]{1,6}\\.net(:[1-9][0-9]{0,3})?/|localhost/|\\[::1\\]:5000/)?\
                     ([a-z0-9]{1,5}(\\.|_|__|-|--|/)){0,3}[a-z0-9]{1,5}\
                     (:[A-Za-z0-9_][A-Za-z0-9_.-]{0,9})?(@sha256:[0-9a-f]{64})?";
const VOLUME: &str = "(/srv/|\\./|)[a-zé]{1,5}( [a-z])?:/v[a-z]{1,5}(:ro|:rw|:ro,Z|:z)?";
const DEVICE: &str = "/dev/[a-z]{1,5}(:/dev/[a-z]{1,5})?(:rw|:r|:rwm)?";

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A valid text with a few slips of the finger in it.
fn near(valid: &'static str) -> impl Strategy<Value = String> {
    let slip = "[-+:/.,_@ \\[\\]0-9aA\t\\x00é]{0,2}|\\.\\.|ro|rw";
    (valid, vec((any::<prop::sample::Index>(), 0..2_usize, slip), 0..3)).prop_map(|(mut text, slips)| {
        for (place, dropped, typed) in slips {
            let start = text.floor_char_boundary(place.index(text.len() + 1));
            text.replace_range(start..text.ceil_char_boundary(start + dropped), &typed);
        }
        text
    })
}

/// The value, if the text is one. Either way nothing panics, and what is printed reads back the same.
fn read<T: FromStr<Err = BadValue> + Display + PartialEq + Debug>(text: &str) -> Option<T> {
    let value = text.parse::<T>().ok()?;
    assert_eq!(value.to_string().parse().as_ref(), Ok(&value), "from {text:?}");
    Some(value)
}

proptest! {
    #![proptest_config(seeded(1000))]

    #[test]
    fn no_text_upsets_a_parser(text in "(?s).{0,20}|[0-9]{0,45}\\.?[0-9]{0,45}[a-zµ]{0,3}") {
        let _ = (read::<Target>(&text), read::<Hostname>(&text), read::<SecretName>(&text), read::<Size>(&text));
        let _ = (read::<Period>(&text), read::<ImageRef>(&text), read::<PortMapping>(&text));
        let _ = (read::<Volume>(&text), read::<Device>(&text));
    }

    #[test]
    fn what_is_written_properly_is_read(
        name in LABEL, host in HOSTNAME, image in IMAGE, volume in VOLUME, device in DEVICE,
    ) {
        prop_assert_eq!(read::<ServiceName>(&name).unwrap().to_string(), name);
        prop_assert_eq!(read::<Hostname>(&format!("{}.", host.to_uppercase())).unwrap().to_string(), host);
        prop_assert_eq!(read::<ImageRef>(&image).unwrap().to_string(), image);
        prop_assert_eq!(read::<Volume>(&volume).unwrap().to_string(), volume);
        prop_assert!(device.starts_with(read::<Device>(&device).unwrap().host.to_str().unwrap()));
    }

    #[test]
    fn a_name_is_one_plain_part_of_a_path(name in near(LABEL), host in near(HOSTNAME)) {
        let names = [
            read::<ServiceName>(&name).map(|it| it.to_string()),
            read::<SecretName>(&name).map(|it| it.to_string()),
            read::<Hostname>(&host).map(|it| it.to_string()),
        ];
        for name in names.iter().flatten() {
            prop_assert!(Path::new(name).components().eq([Component::Normal(name.as_ref())]));
            prop_assert!(name.bytes().all(|it| it.is_ascii_graphic()) && !name.starts_with('-'));
        }
    }

    #[test]
    fn an_image_is_one_that_an_engine_could_pull(text in near(IMAGE)) {
        if let Some(image) = read::<ImageRef>(&text) {
            let name = image.repository().rsplit('/').next().unwrap();
            let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
            prop_assert!(name.starts_with(is_plain) && name.ends_with(is_plain), "{text}");
            prop_assert!(!image.repository().contains("..") && !image.repository().contains(":/"), "{text}");
        }
    }

    #[test]
    fn a_mount_is_what_was_meant_and_climbs_nowhere(volume in near(VOLUME), device in near(DEVICE)) {
        let volume = read::<Volume>(&volume).map(|it| [it.host, it.container]);
        let device = read::<Device>(&device).map(|it| [it.host, it.container]);
        for path in [volume, device].iter().flatten().flatten() {
            prop_assert!(path.components().all(|part| part != Component::ParentDir), "{path:?}");
            prop_assert_eq!(path.to_str().unwrap().trim(), path.to_str().unwrap());
        }
    }

    #[test]
    fn a_port_mapping_keeps_its_numbers(
        address in option::of(any::<IpAddr>()), host in 1..=u16::MAX, container in 1..=u16::MAX,
        protocol in select(Protocol::ALL),
    ) {
        let mapping = PortMapping { address, host, container, protocol };
        prop_assert_eq!(read(&mapping.to_string()), Some(mapping));
    }

    #[test]
    fn a_port_mapping_with_a_slip_is_not_guessed_at(text in near("(127\\.0\\.0\\.1:|\\[::1\\]:)?80:443(/udp)?")) {
        if read::<PortMapping>(&text).is_some() {
            prop_assert!(!text.contains('+') && !text.trim().ends_with('/'), "{text}");
            prop_assert_eq!(text.matches('[').count(), text.matches(']').count());
        }
    }

    #[test]
    fn a_size_is_exact(
        bytes in 0..i64::MAX as u64, hundredths in 0..100_000_u64,
        (unit, factor) in select(&[("kB", 1000), (" MB", 1_000_000), ("GB", 1_000_000_000), ("Gi", 1 << 30), ("m", 1 << 20)]),
    ) {
        prop_assert_eq!(read(&Size(bytes).to_string()), Some(Size(bytes)));
        let text = format!("{}.{:02}{unit}", hundredths / 100, hundredths % 100);
        prop_assert_eq!(read(&text), Some(Size(hundredths * factor / 100)));
    }

    #[test]
    fn a_period_is_the_sum_of_its_parts(
        (days, hours, minutes, millis) in (0..999_u64, 0..99_u64, 0..999_u64, 0..9999_u64), gap in " ?",
        slipped in near("1h30m15s"),
    ) {
        let sum = Duration::from_secs(days * 86_400 + hours * 3600 + minutes * 60) + Duration::from_millis(millis);
        prop_assert_eq!(read(&format!("{days}d{gap}{hours}H{gap}{minutes}m{gap}{millis}ms")), Some(Period(sum)));
        read::<Period>(&slipped);
    }
}
