//! A week of figures for each service and for the node, each in a file of fixed size.
//!
//! The file has three rings of slots, from fine to coarse. A slot is little-endian 64-bit numbers, and names its own time,
//! so one from an earlier turn of its ring is known for stale.

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
};

use mcp_proto::{
    files,
    names::ServiceName,
    traffic::DELAY_BUCKETS,
    v1::{Figures, FiguresRequest, RequestCounts, Sample},
};

pub const PERIOD: i64 = 5;
/// Each ring's step in seconds, and its slots: somewhat more than an hour, a day and a week.
const RINGS: [(i64, i64); 3] = [(PERIOD, 800), (60, 1600), (600, 1100)];
const FIELDS: usize = 9;
const SLOT_BYTES: usize = 8 * (FIELDS + DELAY_BUCKETS);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Slot {
    /// Its start.
    pub time: i64,
    /// How many times CPU was measured.
    pub readings: u64,
    /// Summed over those.
    pub cpu_millicores: u64,
    /// These three are the most. Zero: not measured.
    pub memory_bytes: u64,
    pub memory_limit_bytes: u64,
    pub disk_bytes: u64,
    pub restarts: u64,
    pub traffic: RequestCounts,
}

impl Slot {
    fn add(&mut self, other: &Self) {
        self.readings = self.readings.saturating_add(other.readings);
        self.cpu_millicores = self.cpu_millicores.saturating_add(other.cpu_millicores);
        self.memory_bytes = self.memory_bytes.max(other.memory_bytes);
        self.memory_limit_bytes = self.memory_limit_bytes.max(other.memory_limit_bytes);
        self.disk_bytes = self.disk_bytes.max(other.disk_bytes);
        self.restarts = self.restarts.saturating_add(other.restarts);
        self.traffic.add(&other.traffic);
    }

    fn encode(&self) -> Vec<u8> {
        let Self {
            time,
            readings,
            cpu_millicores,
            memory_bytes,
            memory_limit_bytes,
            disk_bytes,
            restarts,
            traffic,
        } = self;
        let fields: [u64; FIELDS] = [
            *time as u64,
            *readings,
            *cpu_millicores,
            *memory_bytes,
            *memory_limit_bytes,
            *disk_bytes,
            *restarts,
            traffic.requests,
            traffic.errors,
        ];
        let delays = traffic.by_delay.iter().copied().chain(std::iter::repeat(0)).take(DELAY_BUCKETS);
        fields.into_iter().chain(delays).flat_map(u64::to_le_bytes).collect()
    }

    /// `None` unless it is the slot for `time`.
    fn decode(bytes: &[u8], time: i64) -> Option<Self> {
        let mut numbers = bytes.as_chunks().0.iter().map(|bytes| u64::from_le_bytes(*bytes));
        numbers.next().filter(|stored| *stored == time as u64)?;
        let [
            readings,
            cpu_millicores,
            memory_bytes,
            memory_limit_bytes,
            disk_bytes,
            restarts,
            requests,
            errors,
        ] = std::array::from_fn(|_| numbers.next().unwrap_or_default());
        let traffic = RequestCounts {
            requests,
            errors,
            by_delay: if requests > 0 { numbers.collect() } else { Vec::new() },
        };
        Some(Self {
            time,
            readings,
            cpu_millicores,
            memory_bytes,
            memory_limit_bytes,
            disk_bytes,
            restarts,
            traffic,
        })
    }

    fn into_sample(self, seconds: i64) -> Sample {
        let known = |bytes: u64| Some(bytes).filter(|bytes| *bytes > 0);
        Sample {
            unix_seconds: self.time,
            seconds: seconds.try_into().unwrap_or(u32::MAX),
            cpu_millicores: self
                .cpu_millicores
                .checked_div(self.readings)
                .and_then(|mean| mean.try_into().ok()),
            memory_bytes: known(self.memory_bytes),
            memory_limit_bytes: known(self.memory_limit_bytes),
            disk_bytes: known(self.disk_bytes),
            restarts: self.restarts.try_into().unwrap_or(u32::MAX),
            traffic: Some(self.traffic).filter(|traffic| traffic.requests > 0),
        }
    }
}

fn offset(ring: usize, time: i64) -> u64 {
    let (step, slots) = RINGS[ring];
    let index = RINGS[..ring].iter().map(|(_, slots)| slots).sum::<i64>() + (time / step).rem_euclid(slots);
    index as u64 * SLOT_BYTES as u64
}

fn read_slot(file: &File, ring: usize, time: i64) -> Option<Slot> {
    let mut bytes = [0; SLOT_BYTES];
    file.read_exact_at(&mut bytes, offset(ring, time)).ok()?;
    Slot::decode(&bytes, time)
}

/// Its methods block. With no service, they are about the node.
#[derive(Clone)]
pub struct FigureStore(PathBuf);

impl FigureStore {
    pub fn new(folder: PathBuf) -> Self {
        let _ = files::create_private_dir(&folder);
        Self(folder)
    }

    fn path(&self, service: Option<&ServiceName>) -> PathBuf {
        self.0.join(service.map_or(".node", ServiceName::as_str))
    }

    pub fn add(&self, service: Option<&ServiceName>, measured: &Slot) -> io::Result<()> {
        let file =
            File::options().read(true).write(true).create(true).truncate(false).open(self.path(service))?;
        for (ring, (step, _)) in RINGS.into_iter().enumerate() {
            let time = measured.time - measured.time.rem_euclid(step);
            let mut slot = read_slot(&file, ring, time).unwrap_or(Slot { time, ..Slot::default() });
            slot.add(measured);
            file.write_all_at(&slot.encode(), offset(ring, time))?;
        }
        Ok(())
    }

    /// The answer is by the request's clock, so that nodes' samples line up with each other and with events.
    pub fn read(&self, service: Option<&ServiceName>, request: &FiguresRequest, own_now: i64) -> Figures {
        let now = if request.now > 0 { request.now.min(i64::from(u32::MAX)) } else { own_now };
        let reaches = |(step, slots): &(i64, i64)| now.saturating_sub(request.since) < step * (slots - 1);
        let ring = RINGS.iter().position(reaches).unwrap_or(RINGS.len() - 1);
        let (fine, slots) = RINGS[ring];
        let (skew, step) = (
            (own_now - now) / fine * fine,
            (i64::from(request.step_seconds.max(1)) + fine - 1) / fine * fine,
        );
        // Only what has been measured counts as having passed.
        let measured_until = now - now % PERIOD;
        let until = if request.until > 0 { request.until.min(now) } else { now };
        let since = request.since.clamp(now - fine * (slots - 1), now);

        let (file, mut sums) = (File::open(self.path(service)).ok(), Vec::<Slot>::new());
        let times =
            ((since - since % step).max(now - now % fine - fine * slots)..until).step_by(fine as usize);
        for (time, slot) in
            times.filter_map(|time| Some((time - time % step, read_slot(file.as_ref()?, ring, time + skew)?)))
        {
            match sums.last_mut().filter(|sum| sum.time == time) {
                Some(sum) => sum.add(&slot),
                None => sums.push(Slot { time, ..slot }),
            }
        }
        let sample = |sum: Slot| {
            let seconds = (measured_until - sum.time).clamp(PERIOD, step);
            sum.into_sample(seconds)
        };
        Figures {
            step_seconds: step.try_into().unwrap_or(u32::MAX),
            samples: sums.into_iter().map(sample).collect(),
            ..Figures::default()
        }
    }

    pub fn erase(&self, service: &ServiceName) {
        let _ = fs::remove_file(self.path(Some(service)));
    }

    /// Deletes the files that have had nothing new for longer than any ring lasts.
    pub fn sweep(&self) {
        for entry in fs::read_dir(&self.0).into_iter().flatten().flatten() {
            let age = entry.metadata().and_then(|it| it.modified()).ok().and_then(|time| time.elapsed().ok());
            if age.is_some_and(|age| RINGS.iter().all(|(step, slots)| age.as_secs() as i64 > step * slots)) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

#[cfg(test)]
#[test]
fn a_week_is_kept_in_a_fixed_size_and_the_last_hour_finely() {
    let (folder, now, day) = (tempfile::tempdir().unwrap(), 1_800_000_000, 86_400);
    let store = FigureStore::new(folder.path().into());
    for time in (now - 9 * day..now - 3600).step_by(300).chain((now - 3600..now).step_by(5)) {
        let traffic = RequestCounts { requests: 10, errors: 1, by_delay: vec![10] };
        store
            .add(
                None,
                &Slot {
                    time,
                    readings: 1,
                    cpu_millicores: 40,
                    memory_bytes: time as u64,
                    traffic,
                    ..Slot::default()
                },
            )
            .unwrap();
    }
    assert_eq!(store.path(None).metadata().unwrap().len(), 3500 * SLOT_BYTES as u64);
    let read = |age: i64, step_seconds, skew: i64| {
        store.read(
            None,
            &FiguresRequest {
                since: now - skew - age,
                step_seconds,
                now: now - skew,
                ..FiguresRequest::default()
            },
            now,
        )
    };
    let shape = |figures: Figures| (figures.step_seconds, figures.samples.len());
    assert_eq!(
        [read(3600, 0, 0), read(3600, 7, 0), read(7 * day, 0, 0), read(99 * day, 0, 0)].map(shape),
        [(5, 720), (10, 360), (600, 1008), (600, 1099)]
    );
    let last = read(600, 60, 7200).samples.pop().unwrap();
    assert_eq!(
        (last.unix_seconds, last.cpu_millicores, last.memory_bytes),
        (now - 7260, Some(40), Some(now as u64 - 5))
    );
    assert_eq!((last.requests_per_second(), last.errors_per_second()), (2.0, 0.2));
}
