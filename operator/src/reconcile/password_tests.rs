//! Users' passwords, from their Secrets to the plan.

use std::time::{Duration, Instant};

use base64::{Engine, engine::general_purpose::STANDARD};
use kube::runtime::controller::Action;
use prost::Message;
use ring::pbkdf2::{PBKDF2_HMAC_SHA256, verify};
use serde_json::{Value, json};
use spanmq_api::internal::v1::PasswordHash;

use super::tests::{ID, NETWORK, Operator};

const SECRET: &str = "secrets/mq";

impl Operator {
    /// Each user is a name, a Secret and a key.
    fn set_users(&self, users: &[(&str, &str, &str)]) {
        let rule = |(user, name, key): &(&str, &str, &str)| json!({"user": user, "passwordSecretRef": {"name": name, "key": key}, "admin": true});
        let rules: Value = users.iter().map(rule).collect();
        self.api.edit(NETWORK, |it| it["spec"]["access"] = json!({"rules": rules}));
    }

    fn set_password(&self, key: &str, password: &str) {
        self.api.edit(SECRET, |it| it["data"][key] = STANDARD.encode(password).into());
    }

    /// A pass at which the Secrets are due.
    async fn read_again(&self) {
        self.reconciler.networks.lock().get_mut(ID).unwrap().passwords.due = Some(Instant::now());
        self.reconcile().await.unwrap();
    }

    fn hash_of(&self, user: &str) -> Option<PasswordHash> {
        self.published().unwrap().access.unwrap().passwords.remove(&format!("user:{user}"))
    }

    fn degraded(&self) -> Value {
        self.api.get(NETWORK)["status"]["conditions"][2]["message"].take()
    }
}

fn fits(PasswordHash { iterations, salt, hash }: &PasswordHash, password: &str) -> bool {
    let iterations = (*iterations).try_into().unwrap();
    verify(PBKDF2_HMAC_SHA256, iterations, salt, password.as_bytes(), hash).is_ok()
}

#[tokio::test]
async fn a_plan_has_salted_hashes_which_change_only_with_the_password() {
    let operator = Operator::new("a");
    operator.set_password("password", "open sesame\n");
    operator.set_users(&[("billing", "mq", "password"), ("twin", "mq", "password")]);
    operator.reconcile().await.unwrap();
    let (plan, first) = (operator.published().unwrap(), operator.hash_of("billing").unwrap());
    assert!(fits(&first, "open sesame"));
    assert_ne!(first.hash, operator.hash_of("twin").unwrap().hash);
    // The format that the last release reads.
    assert_eq!(plan.format, 2);
    assert!(!String::from_utf8_lossy(&plan.encode_to_vec()).contains("sesame"));
    for path in operator.api.paths().iter().filter(|it| *it != SECRET) {
        assert!(!operator.api.get(path).to_string().contains("sesame"), "{path}");
    }

    operator.api.take_writes();
    operator.set_password("password", "open sesame");
    operator.read_again().await;
    assert_eq!(operator.api.take_writes(), [""; 0]);
    let due = operator.reconciler.networks.lock()[ID].passwords.due.unwrap();
    assert!(due <= Instant::now() + Duration::from_secs(10));

    // A new operator keeps the hashes while it cannot read the Secret, and after it has.
    let operator = Operator::on(operator.api);
    operator.api.fail_reads(SECRET);
    operator.reconcile().await.unwrap();
    assert_eq!(operator.published().as_ref(), Some(&plan));
    operator.api.heal();
    operator.set_users(&[("billing", "mq", "password")]);
    operator.read_again().await;
    assert_eq!([operator.hash_of("billing"), operator.hash_of("twin")], [Some(first), None]);

    operator.set_password("password", "another");
    operator.read_again().await;
    assert!(fits(&operator.hash_of("billing").unwrap(), "another"));
}

#[tokio::test]
async fn a_missing_secret_or_key_is_in_the_status_and_shuts_out_that_user_alone() {
    let operator = Operator::new("a");
    operator.set_password("a", "one");
    operator.set_users(&[("a", "mq", "a"), ("b", "mq", "b"), ("c", "gone", "c")]);
    operator.reconcile().await.unwrap();
    let have_hashes = || ["a", "b", "c"].map(|user| operator.hash_of(user).is_some());
    assert_eq!(have_hashes(), [true, false, false]);
    assert_eq!(operator.condition("Degraded"), "True PasswordUnusable");
    assert_eq!(
        operator.degraded(),
        "user b cannot log in: Secret mq has no key b; \
         user c cannot log in: Secret gone does not exist"
    );

    operator.set_users(&[("a", "mq", "a")]);
    operator.reconcile().await.unwrap();
    assert_eq!(operator.condition("Degraded"), "False AsExpected");

    operator.api.remove(SECRET);
    operator.read_again().await;
    assert_eq!(have_hashes(), [false; 3]);
    assert_eq!(operator.degraded(), "user a cannot log in: Secret mq does not exist");
}

#[tokio::test]
async fn more_users_than_one_pass_reads_each_get_their_turn() {
    let (operator, names) = (Operator::new("a"), Vec::from_iter((10..80).map(|it| it.to_string())));
    operator.set_users(&Vec::from_iter(names.iter().map(|it| (&**it, "mq", &**it))));
    assert_eq!(operator.reconcile().await.unwrap(), Action::requeue(Duration::ZERO));
    assert!(operator.degraded().as_str().unwrap().ends_with("and 59 more"));
    operator.reconcile().await.unwrap();
    assert!(operator.degraded().as_str().unwrap().ends_with("and 65 more"));

    operator.set_password("79", "the last");
    operator.read_again().await;
    operator.read_again().await;
    assert!(operator.hash_of("79").is_some());
}
