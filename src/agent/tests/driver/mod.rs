//! The agent on the simulated driver, in real time, with the model in place of Kubernetes.

mod agent;
mod machine;
mod readings;
