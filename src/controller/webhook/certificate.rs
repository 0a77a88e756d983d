//! The webhook's certificate: self-signed, kept in a Secret that the replicas share, and renewed in time.
//!
//! The API server is given the current certificate and the one before. A replica starts to serve a new one
//! only after it has seen that the API server has it, so no call fails during a renewal. The same holds for a
//! certificate that cert-manager has issued, and its authority.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use x509_cert::der::Decode;

/// For clocks that disagree.
const BACKDATE: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, PartialEq)]
pub struct Certificate {
    pem: String,
    key_pem: String,
    renew_at: Timestamp,
}

#[derive(Clone, Default, PartialEq)]
pub struct Certificates {
    pub current: Option<Certificate>,
    previous: Option<Certificate>,
}

type SecretData = BTreeMap<String, ByteString>;

fn text(data: &SecretData, key: &str) -> Result<String> {
    let text = data
        .get(key)
        .and_then(|bytes| String::from_utf8(bytes.0.clone()).ok());
    text.filter(|text| !text.is_empty())
        .with_context(|| format!("the Secret has no {key}"))
}

fn chain(pem: &[u8]) -> Vec<CertificateDer<'static>> {
    CertificateDer::pem_slice_iter(pem)
        .map_while(Result::ok)
        .collect()
}

impl Certificate {
    fn new(dns_name: &str, now: Timestamp, lifetime: SignedDuration) -> Result<Self> {
        let time = |at: Timestamp| std::time::SystemTime::from(at).into();
        let mut params = rcgen::CertificateParams::new([dns_name.to_owned()])?;
        params.not_before = time(now.checked_sub(BACKDATE)?);
        params.not_after = time(now.checked_add(lifetime)?);
        params.extended_key_usages = vec![rcgen::ExtendedKeyUsagePurpose::ServerAuth];
        let key = rcgen::KeyPair::generate()?;
        Ok(Self {
            pem: params.self_signed(&key)?.pem(),
            key_pem: key.serialize_pem(),
            renew_at: now.checked_add(lifetime / 2)?,
        })
    }

    /// One that is damaged counts as missing, and is replaced.
    fn read(data: &SecretData, prefix: &str) -> Option<Self> {
        let text = |ending| text(data, &format!("{prefix}.{ending}")).ok();
        let certificate = Self {
            pem: text("crt")?,
            key_pem: text("key")?,
            renew_at: text("renew-at")?.parse().ok()?,
        };
        certificate.server_config().is_ok().then_some(certificate)
    }

    /// From cert-manager's Secret, once `bundle` holds the authority that the Secret names, if it names one.
    pub fn issued(data: &SecretData, bundle: &ByteString) -> Result<Self> {
        let certificate = Self {
            pem: text(data, "tls.crt")?,
            key_pem: text(data, "tls.key")?,
            renew_at: Timestamp::MAX,
        };
        certificate.server_config()?;
        certificate.expiry()?;
        let authorities = data
            .get("ca.crt")
            .map(|pem| chain(&pem.0))
            .unwrap_or_default();
        let trusted = chain(&bundle.0);
        ensure!(
            authorities
                .iter()
                .all(|authority| trusted.contains(authority)),
            "the webhook configuration's caBundle does not hold the Secret's ca.crt"
        );
        Ok(certificate)
    }

    pub fn expiry(&self) -> Result<Timestamp> {
        let der = CertificateDer::from_pem_slice(self.pem.as_bytes())?;
        let parsed = x509_cert::Certificate::from_der(&der).map_err(anyhow::Error::msg);
        let not_after = parsed
            .context("cannot read the certificate")?
            .tbs_certificate()
            .validity()
            .not_after;
        // RFC 5280's date for "never" lies just past the last Timestamp.
        Ok(Timestamp::UNIX_EPOCH
            .checked_add(not_after.to_unix_duration())
            .unwrap_or(Timestamp::MAX))
    }

    pub fn server_config(&self) -> Result<Arc<rustls::ServerConfig>> {
        let chain = chain(self.pem.as_bytes());
        // The library's own message can quote a line of the key.
        let key = PrivateKeyDer::from_pem_slice(self.key_pem.as_bytes())
            .ok()
            .context("cannot read the key")?;
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange, but the API client uses it too"
        )]
        let builder = rustls::ServerConfig::builder_with_provider(Arc::new(
            rustls::crypto::ring::default_provider(),
        ));
        let config = builder
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(chain, key);
        Ok(Arc::new(
            config.context("the key does not fit the certificate")?,
        ))
    }
}

impl Certificates {
    pub fn from_secret(data: &SecretData) -> Self {
        Self {
            current: Certificate::read(data, "tls"),
            previous: Certificate::read(data, "previous"),
        }
    }

    pub fn to_secret(&self) -> SecretData {
        let named = [("tls", &self.current), ("previous", &self.previous)].into_iter();
        let entries = named
            .filter_map(|(prefix, certificate)| Some((prefix, certificate.clone()?)))
            .flat_map(|(prefix, certificate)| {
                let parts = [
                    ("crt", certificate.pem),
                    ("key", certificate.key_pem),
                    ("renew-at", certificate.renew_at.to_string()),
                ];
                parts.map(|(ending, text)| {
                    (format!("{prefix}.{ending}"), ByteString(text.into_bytes()))
                })
            });
        entries.collect()
    }

    /// The next state, once half of the current certificate's life is over.
    pub fn renewed(
        &self,
        dns_name: &str,
        now: Timestamp,
        lifetime: SignedDuration,
    ) -> Result<Option<Self>> {
        if self
            .current
            .as_ref()
            .is_some_and(|current| now < current.renew_at)
        {
            return Ok(None);
        }
        let current =
            Certificate::new(dns_name, now, lifetime).context("cannot make a certificate")?;
        Ok(Some(Self {
            current: Some(current),
            previous: self.current.clone(),
        }))
    }

    fn newest_first(&self) -> impl Iterator<Item = &Certificate> {
        self.current.iter().chain(&self.previous)
    }

    pub fn bundle(&self) -> ByteString {
        ByteString(
            self.newest_first()
                .flat_map(|certificate| certificate.pem.bytes())
                .collect(),
        )
    }

    pub fn newest_trusted_by(&self, bundle: &ByteString) -> Option<&Certificate> {
        let bundle = String::from_utf8_lossy(&bundle.0);
        self.newest_first()
            .find(|certificate| bundle.contains(&certificate.pem))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn renewed(certificates: &Certificates, hours: i64) -> Option<Certificates> {
        let now = "2030-01-01T00:00:00Z".parse::<Timestamp>().unwrap()
            + SignedDuration::from_hours(hours);
        certificates
            .renewed("migfit.test.svc", now, SignedDuration::from_hours(100))
            .unwrap()
    }

    #[test]
    fn a_new_certificate_is_served_only_once_it_is_trusted() {
        let first = renewed(&Certificates::default(), 0).unwrap();
        assert!(renewed(&first, 49).is_none());
        let second = Certificates::from_secret(&renewed(&first, 50).unwrap().to_secret());
        assert!(second.current != first.current);
        assert!(second.newest_trusted_by(&first.bundle()) == first.current.as_ref());
        assert!(second.newest_trusted_by(&second.bundle()) == second.current.as_ref());
        assert!(first.newest_trusted_by(&second.bundle()) == first.current.as_ref());
    }

    #[test]
    fn an_issued_certificate_is_served_only_whole_and_once_its_authority_is_trusted() {
        let [own, other] = [0, 1].map(|hours| renewed(&Certificates::default(), hours).unwrap());
        let obstacle = |key: &str, value: &ByteString, bundle: &ByteString| {
            let mut data = own.to_secret();
            data.insert(key.into(), value.clone());
            Certificate::issued(&data, bundle)
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default()
        };
        let (none, both) = (
            ByteString::default(),
            ByteString([other.bundle().0, own.bundle().0].concat()),
        );
        assert_eq!(obstacle("ca.crt", &own.bundle(), &both), "");
        assert_eq!(
            obstacle("ca.crt", &none, &none),
            "",
            "whoever names no authority sets the bundle too"
        );
        assert!(
            obstacle("ca.crt", &own.bundle(), &other.bundle()).contains("caBundle does not hold")
        );
        assert_eq!(
            obstacle("tls.crt", &none, &both),
            "the Secret has no tls.crt"
        );
        assert!(obstacle("tls.key", &other.to_secret()["tls.key"], &both).contains("does not fit"));
        assert_eq!(
            own.current.unwrap().expiry().unwrap().to_string(),
            "2030-01-05T04:00:00Z"
        );
    }

    #[test]
    fn a_key_that_does_not_fit_is_replaced() {
        let [mut data, other] =
            [(); 2].map(|()| renewed(&Certificates::default(), 0).unwrap().to_secret());
        data.insert("tls.key".into(), other["tls.key"].clone());
        assert!(renewed(&Certificates::from_secret(&data), 0).is_some());
    }
}
