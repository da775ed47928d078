#!/usr/bin/env bash
# Sourced from the project's root. JARS is the folder of Debian's Java libraries.

# compile_jms FOLDER: builds the JMS tests and the Spring example there, and sets `classpath`.
compile_jms() {
  local jar jars=${JARS:-/usr/share/java}
  tools/need javac "$jars"/{activemq-client,junit4,spring3-jms}.jar
  classpath=$1
  for jar in activemq-client geronimo-jms_1.1_spec geronimo-j2ee-management-1.1-spec hawtbuf slf4j-api slf4j-nop \
    activemq-{broker,jaas,kahadb-store,openwire-legacy,protobuf} \
    junit4 hamcrest commons-logging spring3-{aop,beans,context,core,expression,jms,messaging,transaction}; do
    classpath+=:$jars/$jar.jar
  done
  javac -Xlint:all,-path -Werror -encoding UTF-8 -cp "$classpath" -d "$1" tests/jms/*.java examples/spring/*.java
}
