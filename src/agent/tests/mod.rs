//! Runs the real reconciler and advertiser on a paused clock, against a model of the API server,
//! the scheduler, the kubelet and one card. The cluster tests check the same against a real kubelet.

mod driver;
mod model;
mod protocol;
mod restarts;
mod seeded;
