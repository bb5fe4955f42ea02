//! Maven and Gradle under the `java` profile.

use pinfold::Guarantee;

use super::tools::for_each_tool_fixture;
use crate::support::{SECRET, ShellFixture, assert_contains, check_tool_installed, for_each_arm};

const PLUGIN_DIRECTORY: &str =
    "/usr/share/maven-repo/org/apache/maven/plugins/maven-compiler-plugin";
const FLAGS: &[&str] = &["--write=.", "--profile=java"];
const MAIN_PATH: &str = "home/project/src/main/java/Main.java";
const MAIN_CLASS: &str = r#"public class Main {
    public static void main(String[] args) throws Exception {
        System.out.println("deleted " + java.io.File.createTempFile("main", "").delete());
    }
}"#;

#[test]
fn maven_compiles_offline_from_the_hosts_downloads() {
    if !check_tool_installed(PLUGIN_DIRECTORY, "libmaven-compiler-plugin-java") {
        return;
    }
    for_each_tool_fixture(|fixture| {
        // Gradle's test covers the arms with mounts.
        if fixture.arm.has_mounts() {
            return;
        }
        let project = "<project><modelVersion>4.0.0</modelVersion>
            <groupId>a</groupId><artifactId>a</artifactId><version>1</version>
            <properties><maven.compiler.release>11</maven.compiler.release></properties></project>";
        let settings = "<settings><mirrors><mirror><id>local</id><mirrorOf>*</mirrorOf>
            <url>file:///usr/share/maven-repo</url></mirror></mirrors></settings>";
        (fixture.shell.scratch)
            .write_file("home/project/pom.xml", project)
            .write_file("home/.m2/settings.xml", settings);
        let compile = format!(
            "mvn -q -B org.apache.maven.plugins:maven-compiler-plugin:$(ls -v {PLUGIN_DIRECTORY} | tail -n 1):compile"
        );
        fixture.shell.run_on_host(&format!("MAVEN_OPTS=-Duser.home=$HOME {compile}"));
        fixture.shell.scratch.write_file(MAIN_PATH, MAIN_CLASS);
        let script = format!("{compile} --offline; java -cp target/classes Main");
        assert_contains(
            fixture.run_in_jail("--profile java", &script).expect_success(),
            "deleted true",
        );
        fixture.shell.assert_protected(FLAGS, &["home/.m2/repository/new"]);
    });
}

#[test]
fn gradle_builds_with_a_home_of_the_projects_own() {
    for_each_tool_fixture(|fixture| {
        // Gradle's file locks need a UDP socket, which only a network namespace can confine.
        if !fixture.arm.has_mounts() {
            return;
        }
        (fixture.shell.scratch)
            .write_file(MAIN_PATH, MAIN_CLASS)
            .write_file("home/project/settings.gradle", "")
            .write_file("home/project/build.gradle", "plugins { id 'java' }")
            .create_dir("home/.gradle/caches/modules-2");
        let script = "gradle -q --offline classes; java -cp build/classes/java/main Main";
        assert_contains(
            fixture.run_in_jail("--profile java", script).expect_success(),
            "deleted true",
        );
        let host_files = ["home/.gradle/init.gradle", "home/.gradle/caches/modules-2/new"];
        fixture.shell.assert_protected(FLAGS, &host_files);
    });
}

#[test]
fn mavens_global_settings_are_readable_unless_they_contain_a_credential() {
    for_each_arm(&[Guarantee::Denies], |arm| {
        let fixture = ShellFixture::new(arm);
        let file = "home/.sdkman/candidates/maven/3.9/conf/settings.xml";
        fixture
            .scratch
            .write_file(file, "<settings><!-- <password>repopwd</password> --></settings>");
        fixture.run_in_jail(FLAGS, &format!("cat $1/{file}")).expect_success();
        for text in [
            format!("<!-- <password>{SECRET}</password> -->"),
            "<!-- a --><url>https://me:x@example.org</url>".into(),
            "<httpHeaders><name>Key</name><value>x</value></httpHeaders>".into(),
        ] {
            fixture.scratch.write_file(file, text);
            fixture.assert_hidden(FLAGS, &[file]);
        }
    });
}

#[test]
fn a_cache_path_that_maven_would_split_is_a_policy_error() {
    for_each_arm(&[], |arm| {
        let mut fixture = ShellFixture::new(arm);
        fixture.set_env("XDG_CACHE_HOME", fixture.scratch.path("a -Dname=value"));
        assert_contains(fixture.run_in_jail(FLAGS, "true").expect_refusal(), "contains whitespace");
    });
}
