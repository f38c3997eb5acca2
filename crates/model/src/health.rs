use crate::Problem;

/// What is known of a GPU's health. Not knowing is a value of its own, so that nobody can mistake it for a fault.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Health {
    Healthy,
    /// The GPU itself is at fault. Only this can evict its pods.
    Sick(Problem),
    /// It cannot be asked, for a reason that lies elsewhere. It takes no new claims, and its pods stay.
    Unknown(Problem),
}

impl Health {
    /// Why it is not healthy.
    pub fn problem(&self) -> Option<&Problem> {
        match self {
            Self::Healthy => None,
            Self::Sick(problem) | Self::Unknown(problem) => Some(problem),
        }
    }
}
