//! Adapts the `java` profile: the JDK's location, and the settings and caches of Maven and Gradle.

use std::path::Path;

use super::builder::{ProfileBuilder, list_subdirectories, read_text};
use super::credentials::may_contain_credential;
use crate::access::Access::Read;
use crate::error::Result;
use crate::escape::printable;
use crate::policy::Net;

/// The global settings of the distribution's Maven.
const SYSTEM_SETTINGS: &str = "/etc/maven/settings.xml";

/// The values in the commented examples of the `settings.xml` that Maven ships.
const EXAMPLE_VALUES: [&str; 4] =
    ["proxypass", "repopwd", "optional; leave empty if not used.", "dev"];

pub(super) fn apply_java_profile(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    let sdkman = builder.locate_install_dir("SDKMAN_DIR", "~/.sdkman")?;
    if let Some(jdk) =
        builder.read_path_variable("JAVA_HOME").filter(|jdk| jdk.join("bin/java").is_file())
    {
        // It is often a symlink to a version, which is granted as an alias if that version is.
        builder.grant(Read, &jdk);
        builder.set_variable("JAVA_HOME", jdk);
    }
    let is_secret_free = |path: &Path| read_text(path).map(|text| is_secret_free_settings(&text));
    if is_secret_free(SYSTEM_SETTINGS.as_ref()) == Some(true) {
        builder.grant(Read, SYSTEM_SETTINGS);
    }
    for maven in list_subdirectories(&sdkman.join("candidates/maven")) {
        let settings = maven.join("conf/settings.xml");
        if is_secret_free(&settings) == Some(false) && !builder.is_granted_by_user(Read, &settings)
        {
            builder.deny(settings);
        }
    }

    let gradle_home = builder.locate_install_dir("GRADLE_USER_HOME", "~/.gradle")?;
    if net.is_offline() && gradle_home.join("caches/modules-2").is_dir() {
        builder.grant(Read, gradle_home.join("caches/modules-2"));
        builder.set_variable("GRADLE_RO_DEP_CACHE", gradle_home.join("caches"));
    }
    configure_maven(builder, net)
}

fn configure_maven(builder: &mut ProfileBuilder, net: Net) -> Result<()> {
    // The JVM takes `user.home` from the account, and ignores `HOME`.
    let project_home = builder.expand_path("${project_cache}/java")?;
    let mut options = format_path_option(builder, "user.home", &project_home)?;
    if net.is_offline() {
        builder.set_variable("MAVEN_ARGS", "--offline");
        let host_repository = builder.expand_path("~/.m2/repository")?;
        let has_downloads = |repository: &Path| list_subdirectories(repository).next().is_some();
        if has_downloads(&host_repository) && !has_downloads(&project_home.join(".m2/repository")) {
            builder.grant(Read, &host_repository);
            options += &format_path_option(builder, "maven.repo.local", &host_repository)?;
            // Maven ignores an artifact that came from a mirror that its settings do not name, unless
            // it finds no record of the origin. Its default locks may be files in the repository.
            options += "-Daether.enhancedLocalRepository.trackingFilename=_none \
                -Daether.lrm.enhanced.trackingFilename=_none \
                -Daether.syncContext.named.factory=rwlock-local \
                -Daether.syncContext.named.nameMapper=gav";
        }
    }
    builder.set_variable("MAVEN_OPTS", options);
    Ok(())
}

/// Maven's script splits `MAVEN_OPTS` into words and expands globs, with no way to quote.
fn format_path_option(builder: &ProfileBuilder, property: &str, path: &Path) -> Result<String> {
    let is_special =
        |character: char| character.is_whitespace() || "*?[\"'\\$`".contains(character);
    match path.to_str().filter(|text| !text.contains(is_special)) {
        Some(text) => Ok(format!("-D{property}={text} ")),
        None => Err(builder.origin.error(format!(
            "Maven cannot be given the path {}, which contains whitespace or a shell metacharacter",
            printable(path)
        )).into()),
    }
}

/// The comments of the stock file mention passwords, so only their example values are checked.
fn is_secret_free_settings(text: &str) -> bool {
    let mut values = ["<password>", "<passphrase>", "<value>"]
        .into_iter()
        .flat_map(|tag| text.split(tag).skip(1))
        .map(|rest| rest.split('<').next().unwrap_or_default());
    let uncommented: String = (text.split("<!--").enumerate())
        .map(|(index, part)| match index {
            0 => part,
            _ => part.split_once("-->").map_or(part, |(_, rest)| rest),
        })
        .collect();
    values.all(|value| EXAMPLE_VALUES.contains(&value)) && !may_contain_credential(&uncommented)
}
