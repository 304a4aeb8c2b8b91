//! When to draw: at once after a quiet spell, never more than 30 times a second, and each second for ages.

use std::time::Duration;

use tokio::time::Instant;

const FRAME: Duration = Duration::from_millis(34);
const CLOCK: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// Log lines get every other frame at most, which leaves the ones between free for a key.
    Stream,
    Prompt,
}

pub struct Pace {
    waiting: Option<Urgency>,
    last_frame: Instant,
    last_prompt_frame: Option<Instant>,
    next_second: Instant,
}

impl Pace {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            waiting: Some(Urgency::Prompt),
            last_frame: now,
            last_prompt_frame: None,
            next_second: now + CLOCK,
        }
    }

    pub fn note(&mut self, urgency: Urgency) {
        self.waiting = self.waiting.max(Some(urgency));
    }

    pub fn next_frame(&self) -> Instant {
        match self.waiting {
            Some(Urgency::Prompt) => self.last_prompt_frame.map_or(self.last_frame, |last| last + FRAME),
            Some(Urgency::Stream) => self.last_frame + 2 * FRAME,
            None => self.next_second.max(self.last_frame + 2 * FRAME),
        }
    }

    /// Whether a frame is due. If so, it counts as drawn.
    pub fn take_frame(&mut self) -> bool {
        let now = Instant::now();
        if now < self.next_frame() {
            return false;
        }
        if self.waiting.take() == Some(Urgency::Prompt) {
            self.last_prompt_frame = Some(now);
        }
        if now >= self.next_second {
            self.next_second =
                Some(self.next_second + CLOCK).filter(|next| *next > now).unwrap_or(now + CLOCK);
        }
        self.last_frame = now;
        true
    }
}
